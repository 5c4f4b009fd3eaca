"""What a node that runs another program may hear, where no token shows that it belongs to the job.

torchrun lets nodes run different programs, so such a node is seated. It may also be a stranger's that dialled the
wrong job, so it gets no exception, source line or path: only codes and ranks.
"""

from msgspec import structs

from rankcall.model import words
from rankcall.model.finding import Finding
from rankcall.model.status import JobStatus
from rankcall.wire import messages
from rankcall.wire.messages import Message


def for_outsider(message: Message) -> Message | None:
    """None for a message that is withheld, as is any kind that is not listed here."""
    match message:
        case messages.Beat() | messages.Start() | messages.Over() | messages.TakeSnapshot():
            return message
        case messages.Parcel():  # Preflight's addresses, and its table of the hosts.
            return message
        case messages.Notice(findings):
            return messages.Notice([_without_details(finding) for finding in findings])
        case messages.Stop(cause):
            return structs.replace(message, cause=_without_details(cause))
        case messages.Status():
            note = "This node runs another program than the main node. Ask on the main node."
            return structs.replace(message, answer=JobStatus(note=note))
    return None


def _without_details(finding: Finding) -> Finding:
    about = f" on {words.ranks(finding.ranks)}" if finding.ranks else ""
    return Finding(
        code=finding.code,
        severity=finding.severity,
        certainty=finding.certainty,
        summary=f"the main node reports {finding.code.value}{about}",
        nodes=finding.nodes,
        ranks=finding.ranks,
        evidence=["The details are withheld, because this node runs another program than the main node."],
        fix="Read them on the main node. To get them here, set the same RANKCALL_TOKEN on every node.",
    )
