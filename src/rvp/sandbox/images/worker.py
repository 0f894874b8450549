"""The process that touches a stranger's layers: an order on standard input, a report on standard output."""

import ctypes
import hashlib
import os
import resource
import signal
import sys
from io import BufferedReader
from pathlib import Path

import msgspec

from rvp.core.errors import RvpError
from rvp.sandbox.images.errors import ImageError, ImageFetchError
from rvp.sandbox.images.layer import Budget, LayerReader
from rvp.sandbox.images.orders import MAX_WORKER_CPU_S, MAX_WORKER_MEMORY_BYTES, Layer, Order, Report
from rvp.sandbox.images.scan import Scanner
from rvp.sandbox.images.unpack import Tree

_PR_SET_PDEATHSIG = 1
_CAPABILITY_VERSION_3 = 0x20080522
_CHOWN, _DAC_OVERRIDE, _FOWNER, _FSETID, _SETFCAP = 0, 1, 3, 4, 31
_UNPACK_CAPABILITIES = sum(1 << bit for bit in (_CHOWN, _DAC_OVERRIDE, _FOWNER, _FSETID, _SETFCAP))
_NOBODY = 65534

_libc = ctypes.CDLL(None, use_errno=True)


def main() -> None:
    order = msgspec.json.decode(sys.stdin.buffer.read(), type=Order)
    report = Report()
    try:
        _carry_out(order, report)
    except ImageError as error:
        report.image_fault = str(error)
    except RvpError as error:
        report.machine_fault = str(error)
    except OSError as error:
        report.machine_fault = f"This machine cannot {order.task} it ({error.strerror})."
    sys.stdout.buffer.write(msgspec.json.encode(report))
    sys.stdout.flush()


def _carry_out(order: Order, report: Report) -> None:
    files = {layer.digest: Path(layer.path).open("rb") for layer in order.layers}  # noqa: SIM115
    budget = Budget(order)
    scanner = Scanner(order.rules) if order.task == "scan" else None
    tree = Tree(budget)
    _confine(order)
    for layer in order.layers:
        file = files[layer.digest]
        file.seek(0)
        try:
            reader = LayerReader(file, budget)
            if scanner is None:
                tree.apply(reader)
                if reader.diff_id() != layer.diff_id:
                    raise ImageError("is corrupt (its content is not what the image's config lists)")
            else:
                report.verdicts[layer.digest] = scanner.first_match(reader, Path("/spool"))
                if report.verdicts[layer.digest]:
                    return
        except MemoryError:
            raise ImageError(f"It needs over {MAX_WORKER_MEMORY_BYTES} bytes of memory to unpack.") from None
        except ImageError as error:
            raise _blame(layer, file, error, report) from None
    if scanner is None:
        report.size_bytes = tree.finish()
        # The store renames the tree into use next, and a power cut must not keep the name but lose the data.
        _check(_libc.syncfs(os.open("/", os.O_RDONLY)))


def _blame(layer: Layer, file: BufferedReader, error: ImageError, report: Report) -> RvpError:
    file.seek(0)
    if f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}" == layer.digest:
        return ImageError(f"Layer {layer.digest} {error}: rebuild the image.")
    report.damaged_layer = layer.digest
    return ImageFetchError(f"This machine's copy of layer {layer.digest} was damaged on its disk.")


def _confine(order: Order) -> None:
    if os.geteuid() != 0:
        raise ImageFetchError("Unpacking images needs root: run the agent as root.")
    os.nice(10)
    _lower_limit(resource.RLIMIT_CPU, MAX_WORKER_CPU_S)
    _lower_limit(resource.RLIMIT_DATA, MAX_WORKER_MEMORY_BYTES)
    _lower_limit(resource.RLIMIT_CORE, 0)
    os.chroot(order.folder)
    os.chdir("/")
    # From here on, a late import would load the image's own code.
    sys.meta_path.clear()
    sys.path.clear()
    if order.task == "scan":
        os.chown("/", _NOBODY, _NOBODY)
        os.setgroups([])
        os.setgid(_NOBODY)
        os.setuid(_NOBODY)
    else:
        header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
        _check(_libc.capset(header, (ctypes.c_uint32 * 6)(_UNPACK_CAPABILITIES, _UNPACK_CAPABILITIES)))
    # Last, because a change of user clears it.
    _check(_libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)))
    if os.getppid() != order.parent_pid:
        raise ImageFetchError("The agent has stopped.")


def _lower_limit(kind: int, value: int) -> None:
    hard = resource.getrlimit(kind)[1]
    resource.setrlimit(kind, (value if hard == resource.RLIM_INFINITY else min(value, hard), hard))


def _check(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


if __name__ == "__main__":
    # An orderly shutdown may make libc load its unwinder, and it would look for that inside the image.
    try:
        main()
        os._exit(0)
    except BaseException as failure:
        os.write(2, f"{failure!r}\n".encode(errors="replace"))
    finally:
        os._exit(1)
