"""Facts about interfaces, ports and RDMA adapters."""
