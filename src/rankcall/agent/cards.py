"""What this node says of itself in the roll call."""

import hashlib
import os
import socket

from rankcall.model.request import Policy, Program, Shape
from rankcall.model.roll import Card


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def new_card(shape: Shape, policy: Policy, job_id: str, program: Program | None = None) -> Card:
    # Nodes may keep the same script in different folders.
    script, arguments = (os.path.basename(program.target), list(program.arguments)) if program else ("", [])
    return Card(
        nonce=os.urandom(8).hex(),
        host=socket.gethostname(),
        shape=shape,
        policy=policy,
        job=digest(job_id),
        script=digest(script),
        identity=digest(script, arguments, shape.nodes.value, job_id),
    )
