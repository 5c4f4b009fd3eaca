from support.workplace import no_gpu, workplace  # noqa: F401
