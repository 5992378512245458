"""Compile kernels for this CPU from LLVM's text, and run them on torch's own threads."""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

_COMPILING = threading.Lock()  # LLVM's context is not for several threads at once

# The arguments go to each thread as an array. `torch_parallel_for` is of torch's stable C ABI.
_ENTRY = """
define void @entry({parameters}) {{
  %arguments = alloca i64, i64 {count}
  {stores}
  call void @prepare(i64 0, i64 0, ptr %arguments)
  %parallel_for = inttoptr i64 {parallel_for} to ptr
  call i32 %parallel_for(i64 0, i64 %a0, i64 %a1, ptr @work, ptr %arguments)
  ret void
}}
"""


class Function:
    """One that takes a range of items and the kernel's arguments, which are in `self[name]`.

    Calling it with an instruction appends that, and gives the name of its result.
    """

    def __init__(self, name: str, arguments: Sequence[str]) -> None:
        self._head = [f"define void @{name}(i64 %begin, i64 %end, ptr %arguments) {{"]
        self._body: list[str] = []
        places = (
            self(f"getelementptr i64, ptr %arguments, i64 {n}") for n in range(len(arguments))
        )
        self._arguments = {
            n: self(f"load i64, ptr {at}") for n, at in zip(arguments, places, strict=True)
        }

    def __getitem__(self, name: str) -> str:
        return self._arguments[name]

    def __call__(self, instruction: str) -> str:
        self._body.append(f"{(name := f'%v{len(self._body)}')} = {instruction}")
        return name

    def __str__(self) -> str:
        return "\n  ".join([*self._head, *self._body, "ret void"]) + "\n}\n"

    def index(self, *terms: object) -> str:
        """((a * b + c) * d + e) ..."""
        value = str(terms[0])
        for factor, addend in zip(terms[1::2], terms[2::2], strict=True):
            value = self(f"add i64 {self(f'mul i64 {value}, {factor}')}, {addend}")
        return value

    def below(self, value: object, limit: str) -> str:
        """The value, or the last one before the limit."""
        is_below, last = self(f"icmp slt i64 {value}, {limit}"), self(f"sub i64 {limit}, 1")
        return self(f"select i1 {is_below}, i64 {value}, i64 {last}")

    def address(self, argument: str, element: str, index: object) -> str:
        start = self(f"inttoptr i64 {self[argument]} to ptr")
        return self(f"getelementptr {element}, ptr {start}, i64 {index}")

    def variable(self, kind: str, value: str) -> str:
        self._head.append(f"{(name := f'%p{len(self._head)}')} = alloca {kind}")
        self.store(kind, value, name)
        return name

    def load(self, kind: str, address: str) -> str:
        return self(f"load {kind}, ptr {address}, align 1")

    def store(self, kind: str, value: str, address: str) -> None:
        self._body.append(f"store {kind} {value}, ptr {address}, align 1")

    def prefetch(self, address: str, offset_bytes: int) -> None:
        ahead = self(f"getelementptr i8, ptr {address}, i64 {offset_bytes}")
        self._body.append(f"call void @llvm.prefetch(ptr {ahead}, i32 0, i32 3, i32 1)")

    @contextmanager
    def loop(self, start: object, stop: object, step: int = 1) -> Iterator[str]:
        counter, label = self.variable("i64", str(start)), f"loop{len(self._body)}"
        self._body += [f"br label %{label}", f"{label}:"]
        goes_on = self(f"icmp slt i64 {(value := self.load('i64', counter))}, {stop}")
        self._body += [f"br i1 {goes_on}, label %{label}.in, label %{label}.end", f"{label}.in:"]
        yield value
        self.store("i64", self(f"add i64 {value}, {step}"), counter)
        self._body += [f"br label %{label}", f"{label}.end:"]


def compile_kernel(prepare: Function, work: Function, count: int) -> Callable[..., None]:
    """A call runs `prepare` once, and then `work` on each thread's share of the items.

    Its `count` arguments are integers: the number of items, the fewest for a thread, and its own.
    """
    import llvmlite.binding as llvm

    store = "%at{0} = getelementptr i64, ptr %arguments, i64 {0}\n  store i64 %a{0}, ptr %at{0}"
    entry = _ENTRY.format(
        parameters=", ".join(f"i64 %a{n}" for n in range(count)),
        count=count,
        stores="\n  ".join(map(store.format, range(count))),
        parallel_for=_parallel_for(),
    )
    with _COMPILING:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_default_triple().create_target_machine(
            llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), jit=True
        )
        module = llvm.parse_assembly(f"{prepare}{work}{entry}")
        passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1))
        passes.getModulePassManager().run(module, passes)
        engine = llvm.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        address = engine.get_function_address("entry")
    kernel: Any = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * count)(address)
    kernel.engine = engine  # it owns the machine code
    return kernel  # type: ignore[no-any-return]


@functools.cache
def _parallel_for() -> int | None:
    files = Path(torch.__file__).with_name("lib").glob("*torch_cpu.*")
    library = next(file for file in files if file.suffix in (".so", ".dylib", ".dll"))
    return ctypes.cast(ctypes.CDLL(str(library)).torch_parallel_for, ctypes.c_void_p).value
