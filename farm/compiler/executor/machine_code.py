"""Turns a built TVM module into JSON that holds its machine code, and back, with no C compiler or linker.

TVM loads object code only from a linked library, and LLVM IR only by generating its code again, which takes tens of
milliseconds. So the generated assembly is saved, as inline assembly in a module of IR that has nothing else but the
symbols that TVM looks up. TVM's JIT then only has to assemble it.
"""

import base64
import io
import re
import struct
import tempfile

import tvm
import tvm_ffi

from farm.canonical import Json

_FUNCTIONS = re.compile(r"^define .*?@(__tvm_ffi_\w+)\(", re.MULTILINE)
# TVM fills these in when it loads a module. One of them leads to the thread pool.
_POINTERS = re.compile(r"^@(\w+) = .*\bdllexport\b.* global ptr null", re.MULTILINE)
_DEBUG_SECTIONS = re.compile(r"^\t\.section\t\.debug_.*\n(?:(?!\t\.(?:section|text|data|bss)\b).*\n)*", re.MULTILINE)
# Without these, every symbol of the assembly is local to it.
_DECLARATIONS = re.compile(r"^\t\.(?:globl|weak|hidden|type|size|loc|file)\t.*\n", re.MULTILINE)

_ENTRY = """
declare hidden i32 @saved{name}(ptr, ptr, i32, ptr)
define i32 @{name}(ptr %self, ptr %arguments, i32 %count, ptr %result) nounwind {{
  %status = tail call i32 @saved{name}(ptr %self, ptr %arguments, i32 %count, ptr %result)
  ret i32 %status
}}"""


def to_json(module: tvm.runtime.Module) -> Json:
    """Generates the machine code of a module that has just been built, and returns it with that of its GPU kernels."""
    devices = [[kind, base64.b64encode(code).decode()] for kind, code in _imports(module)]
    return {"host": _assembled(module), "devices": devices}


def from_json(saved: Json) -> tvm.runtime.Module:
    """Loads what `to_json` returned. Raises OSError if it cannot write the temporary file that TVM reads."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".ll") as file:
        file.write(saved["host"])
        file.flush()
        module = tvm_ffi.load_module(file.name, keep_module_alive=False)
    for kind, code in saved["devices"]:
        module.import_module(tvm_ffi.get_global_func(f"ffi.Module.load_from_bytes.{kind}")(base64.b64decode(code)))
    return module


def _assembled(module: tvm.runtime.Module) -> str:
    """Returns LLVM IR that exports what the module does, and holds its code as assembly."""
    source = module.inspect_source("ll")
    functions, pointers = _FUNCTIONS.findall(source), _POINTERS.findall(source)
    assembly = _DECLARATIONS.sub("", _DEBUG_SECTIONS.sub("", module.inspect_source("asm")))
    for name in pointers:
        assembly = assembly.replace(f"\n{name}:", "\n")
    for name in functions:
        assembly = assembly.replace(f"\n{name}:", f"\nsaved{name}:")
    quoted = assembly.replace("\\", "\\5C").replace('"', "\\22")
    lines = [*re.findall(r"^target .*", source, re.MULTILINE), f'module asm "{quoted}"']
    lines += [f"@{name} = global ptr null" for name in pointers]
    return "\n".join([*lines, *(_ENTRY.format(name=name) for name in functions)])


def _imports(module: tvm.runtime.Module) -> list[tuple[str, bytes]]:
    """Returns the kind and the bytes of each module that this one imports, from the blob that a library would hold."""
    if not module.imports:
        return []
    blob = io.BytesIO(tvm_ffi.get_global_func("runtime.ModulePackImportsToTensor")(module).numpy().tobytes())

    def read(item_size: int = 1) -> bytes:
        return blob.read(struct.unpack("<Q", blob.read(8))[0] * item_size)

    blob.seek(8)  # past its length, to the two arrays of the tree of imports, in which the host's module comes first
    read(8), read(8), read()
    return [(read().decode(), read()) for _ in module.imports]
