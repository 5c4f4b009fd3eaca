import os
import socket
import threading

import pytest

from rankcall.collect.process.nccl_ras import complaints

# In the layout of NCCL's ras/client_support.cc.
REPORT = """OK
Job summary
===========

Errors
======

DEAD
  1 job process is considered dead (unreachable via the RAS network)
  Process 4242 on node 198.51.100.11 managing GPU 3

Warnings
========

#0-0 (27a079b828ff1a75) MISMATCH
  Communicator ranks have different AllReduce operation counts

"""


@pytest.fixture
def service():
    """A listener that answers as RAS does, and the requests that it got."""
    listener, requests = socket.create_server(("127.0.0.1", 0)), []

    def serve():
        with listener.accept()[0] as connection:
            requests.append(connection.recv(100))
            connection.sendall(REPORT.encode())

    threading.Thread(target=serve, daemon=True).start()
    yield {"NCCL_RAS_ADDR": f"localhost:{listener.getsockname()[1]}"}, requests
    listener.close()


def test_errors_and_warnings_become_a_line_each(service):
    dead, mismatch = complaints([os.getpid()], service[0])
    assert dead.startswith("DEAD: 1 job process") and "4242" in dead
    assert mismatch.endswith("MISMATCH: Communicator ranks have different AllReduce operation counts")


def test_a_listener_that_is_not_one_of_our_ranks_is_not_dialled(service):
    assert complaints([os.getppid()], service[0]) == [] and service[1] == []
