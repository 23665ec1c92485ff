"""Usage: generate_binding.py INCLUDE_FOLDER. Prints fusecomm/_binding.py for those headers."""

import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from pycparser import CParser, c_ast, c_generator

INTEGERS = ("int32_t", "int64_t", "uint8_t", "uint64_t", "size_t")
HEAD = '''"""The C ABI for ctypes. python/generate_binding.py writes this from the headers."""

import ctypes as c

from fusecomm._structs import Sized
'''


def parse(folder: str) -> Any:
    # The standard headers are left out, since they are full of the compiler's extensions.
    skipped = ["-D_STDDEF_H", "-D_STDDEF_H_", "-D_ANSI_STDDEF_H", "-D_GCC_WRAP_STDINT_H"]
    command = ["cc", "-E", "-P", *skipped, f"-I{folder}", f"{folder}/fusecomm.h"]
    source = subprocess.check_output(command, text=True)
    return CParser().parse("".join(f"typedef int {name};" for name in INTEGERS) + source).ext


def class_name(name: str) -> str:
    return name.removeprefix("fusecomm_").title().replace("_", "")


def translate(declarations: Any) -> Iterator[str]:
    types = {name: "c.c_" + name.removesuffix("_t") for name in (*INTEGERS, "int", "double")}
    types |= {"size_t": "c.c_size_t", "void": "None"}

    def type_of(node: Any) -> str:
        if not isinstance(node, c_ast.PtrDecl):
            return types[node.type.names[0]]
        names = getattr(node.type.type, "names", None)
        return "c.c_char_p" if names == ["char"] else "c.c_void_p"

    def signature(function: Any) -> str:
        given = [type_of(parameter.type) for parameter in function.args.params]
        return ", ".join([type_of(function.type), *(each for each in given if each != "None")])

    functions = []
    for node in declarations[len(INTEGERS) :]:
        inner = getattr(node.type, "type", None)
        if isinstance(node.type, c_ast.Enum):
            for each in node.type.values.enumerators:
                value = c_generator.CGenerator().visit(each.value)
                yield f"{each.name.removeprefix('FUSECOMM_')} = {value}"
        elif isinstance(node.type, c_ast.FuncDecl):
            functions.append(
                f'    "{node.name.removeprefix("fusecomm_")}": [{signature(node.type)}],'
            )
        elif not isinstance(inner, c_ast.Struct):
            types[node.name] = type_of(node.type)
        elif inner.decls:
            fields = []
            for field in inner.decls:
                kind = type_of(field.type)
                if isinstance(field.type.type, c_ast.FuncDecl):
                    kind = class_name(f"{node.name}_{field.name}")
                    yield f"{kind} = c.CFUNCTYPE({signature(field.type.type)})"
                fields.append(f'("{field.name}", {kind})')
            base = "Sized" if inner.decls[0].name == "struct_size" else "c.Structure"
            yield f"class {class_name(node.name)}({base}):\n    _fields_ = [{', '.join(fields)}]"
    yield "# The result of each, and then its parameters."
    yield "FUNCTIONS: dict[str, list[type | None]] = {"
    yield from [*functions, "}"]


if __name__ == "__main__":
    print(HEAD, *translate(parse(sys.argv[1])), sep="\n")
