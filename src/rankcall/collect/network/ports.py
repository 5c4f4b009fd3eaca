"""Facts for a main node that cannot be reached. psutil is loaded only then."""

import ipaddress
import socket


def holder(port: int) -> str:
    """A sentence on the process that uses a TCP port. Its arguments may be secret, so it gives only the name."""
    import psutil

    try:
        users = [each for each in psutil.net_connections("tcp") if each.laddr and each.laddr.port == port]
        if pid := next((each.pid for each in users if each.pid), None):
            process = psutil.Process(pid)
            return f"It is held by {process.name()} (process {pid} of user {process.username()})."
    except psutil.Error:
        pass
    return f"Its holder is not visible to this user; `sudo ss -tlnp 'sport = {port}'` shows it."


def own_addresses() -> list[str]:
    """Those that another host could dial."""
    import psutil

    families = (socket.AF_INET, socket.AF_INET6)
    found = [each.address for group in psutil.net_if_addrs().values() for each in group if each.family in families]
    return [text for text in found if not ((ip := ipaddress.ip_address(text)).is_loopback or ip.is_link_local)]
