"""Prints the host of rank 0, as the PMIx server of Open MPI's mpirun knows it. Run by path."""

import ctypes

STRING = 3  # PMIX_STRING. It and the two layouts are fixed by the PMIx standard's ABI.


class Process(ctypes.Structure):
    _fields_ = (("namespace", ctypes.c_char * 256), ("rank", ctypes.c_uint32))


class Value(ctypes.Structure):
    _fields_ = (("type", ctypes.c_uint16), ("string", ctypes.c_char_p))


def main() -> None:
    pmix, no_options = ctypes.CDLL("libpmix.so.2"), (None, ctypes.c_size_t(0))
    process, value = Process(), ctypes.POINTER(Value)()
    if pmix.PMIx_Init(ctypes.byref(process), *no_options):
        return
    process.rank = 0
    failed = pmix.PMIx_Get(ctypes.byref(process), b"pmix.hname", *no_options, ctypes.byref(value))
    if not failed and value.contents.type == STRING:
        print(value.contents.string.decode())
    pmix.PMIx_Finalize(*no_options)  # mpirun ends the job if a client leaves without this.


if __name__ == "__main__":
    main()
