"""Why a host could not be started over ssh."""

import re
import sys
from collections.abc import Sequence

from msgspec import structs

import rankcall
from rankcall.model.codes import Code
from rankcall.model.finding import Certainty, Finding, Severity
from rankcall.model.words import duration, listing
from rankcall.remote.ssh.protocol import working_directory

SSH_ITSELF_FAILED = 255
# OpenSSH's words, what they mean, and the fix.
_SSH_SAYS = (
    ("Could not resolve hostname", "its name is unknown", "Check the spelling, or use its address."),
    ("Connection refused", "the connection was refused", "Start sshd there, or name its port with --ssh_port."),
    (
        "REMOTE HOST IDENTIFICATION HAS CHANGED",
        "its host key has changed",
        "If the machine was replaced, run `ssh-keygen -R HOST`, then `ssh HOST` once.",
    ),
    ("Host key verification failed", "its host key is not known", "Run `ssh HOST` once, and accept the key."),
    (
        r"Permission denied \(.*(password|keyboard-interactive)",
        "it accepts none of your keys, and would ask for a password",
        "Run `ssh-copy-id HOST`. If your key has a passphrase, load it with ssh-add.",
    ),
    (
        r"Permission denied \(|Too many authentication failures",
        "it accepts none of your keys",
        "Put your public key into ~/.ssh/authorized_keys there. If your key has a passphrase, load it with ssh-add.",
    ),
    ("timed out", "it did not answer", "Check the address, and that no firewall drops the ssh port."),
    ("No route to host|Network is unreachable", "there is no route to it", "Check the address, and that it is up."),
)


def _finding(host: str, cause: str, fix: str, printed: Sequence[str]) -> Finding:
    return Finding(
        code=Code.SSH_FAILED,
        summary=f"{host} could not be started over ssh: {cause}",
        nodes=[host],
        evidence=[f"{host}: {line}" for line in printed],
        fix=fix.replace("HOST", host),
    )


def not_started(host: str, status: int, lacking: str, printed: Sequence[str]) -> Finding:
    """`lacking` is what our own script found missing; `printed` is the end of what ssh and the shell wrote."""
    same_path = "Every host needs it under the same path as this one: use a shared file system, or the same image."
    lacks = {
        "directory": (f"it has no directory {working_directory()}", same_path),
        "python": (f"it has no Python at {sys.executable}", same_path),
        "rankcall": (f"{sys.executable} cannot load rankcall there", "Install rankcall in that environment there."),
        "setup": ("the script of --venv_script failed there", "Check that the host has it, and that it succeeds."),
    }
    if lacking in lacks:
        return _finding(host, *lacks[lacking], printed[-3:])
    for words, cause, fix in _SSH_SAYS if status == SSH_ITSELF_FAILED else ():
        if said := [line for line in printed if re.search(words, line)]:
            return _finding(host, cause, fix, said[-1:])
    cause = f"ssh ended with status {status} before rankcall ran there"
    return _finding(host, cause, "See what `ssh HOST true` does.", printed[-5:])


def no_client(host: str, error: OSError) -> Finding:
    return _finding(host, f"ssh cannot be run on this host ({error.strerror})", "Install OpenSSH's client.", ())


def other_version(host: str, version: str) -> Finding:
    cause = f"it has rankcall {version}, and this host has {rankcall.__version__}"
    return _finding(host, cause, "Install the same version on every host.", ())


def silent(host: str, seconds: float, printed: Sequence[str]) -> Finding:
    fix = "See whether `ssh HOST true` returns. A shell start-up file must not wait for input or start another shell."
    return _finding(host, f"rankcall had not answered from there after {duration(seconds)}", fix, printed[-5:])


def still_waiting(hosts: Sequence[str]) -> Finding:
    return Finding(
        code=Code.SSH_FAILED,
        severity=Severity.NOTE,
        summary=f"waiting for ssh to start rankcall on {listing(hosts)}",
        nodes=hosts,
        fix="",
    )


def lost(host: str, status: int, printed: Sequence[str]) -> Finding:
    return Finding(
        code=Code.SSH_FAILED,
        summary=f"the ssh connection to {host} ended with status {status} while the job ran",
        nodes=[host],
        evidence=[f"{host}: {line}" for line in printed[-2:]],
        fix="Check that host and the network. Start long jobs from one of the hosts, under tmux or nohup.",
    )


def unexplained(host: str, status: int) -> Finding:
    return Finding(
        code=Code.CAUSE_UNKNOWN,
        certainty=Certainty.LIKELY,
        summary=f"rankcall on {host} ended with status {status} and left no report",
        nodes=[host],
        fix="Read that host's last lines above.",
    )


def together(findings: Sequence[Finding]) -> Finding:
    """The first host's finding, with the other hosts' as evidence."""
    nodes = [node for finding in findings for node in finding.nodes]
    others = [finding.summary for finding in findings[1:]]
    return structs.replace(findings[0], nodes=nodes).noting(*others)
