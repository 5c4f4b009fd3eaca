"""What this node says of itself in the roll call."""

import hashlib
import os
import socket
from collections.abc import Mapping

from msgspec import structs

from rankcall.model.rendezvous import NodeInfo
from rankcall.model.request import Policy, Program, Shape
from rankcall.model.secrets import redact_all, redact_arguments


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def without_secrets(shape: Shape, secrets: Mapping[str, str]) -> Shape:
    """The main address stays as it is, even if a variable such as AUTH_HOST holds it too: it has to be dialled."""
    clean = redact_all(shape, secrets)
    return structs.replace(clean, main_address=structs.replace(clean.main_address, value=shape.main_address.value))


def new_node_info(shape: Shape, policy: Policy, job_id: str, program: Program | None = None) -> NodeInfo:
    # Nodes may keep the script in different folders. Secrets are left out, since a weak one can be found from a hash.
    script, arguments = (os.path.basename(program.target), redact_arguments(program.arguments)) if program else ("", [])
    return NodeInfo(
        nonce=os.urandom(8).hex(),
        host=socket.gethostname(),
        shape=shape,
        policy=policy,
        job=digest(job_id),
        script=digest(script),
        command=digest(script, arguments),
        identity=digest(script, arguments, shape.nodes.value, job_id),
    )
