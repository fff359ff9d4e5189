"""Turn PTX into fatbins, and fatbins into the C table that embedded.h declares.

embed.py fatbin OUTPUT PTX TOOLKIT_BIN [ARCH...]
embed.py table OUTPUT FATBIN...
"""

import hashlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path

# What CUDA 12.0's driver can compile. ptxas refuses the file if it uses anything newer.
PTX_VERSION = ".version 8.0"


def make_fatbin(output: str, ptx: str, toolkit: str, *archs: str) -> None:
    text = re.sub(r"^\.version .*$", PTX_VERSION, Path(ptx).read_text(), count=1, flags=re.M)
    # Only a hint, but one that this version does not know.
    text = re.sub(r'^\s*\.pragma "used_bytes_mask \w+";$', "", text, flags=re.M)
    with tempfile.TemporaryDirectory() as folder:
        portable = Path(folder, "kernels.ptx")
        portable.write_text(text)
        images = []
        for arch in archs:
            cubin = Path(folder, f"{arch}.cubin")
            subprocess.run(
                [Path(toolkit, "ptxas"), f"-arch=sm_{arch}", "--fmad=false", portable, "-o", cubin],
                check=True,
            )
            images.append(f"--image3=kind=elf,sm={arch},file={cubin}")
        images.append(f"--image3=kind=ptx,sm=75,file={portable}")
        # Uncompressed, so that the PTX can also be given to a driver as plain text.
        subprocess.run(
            [Path(toolkit, "fatbinary"), "--64", "--compress=false", f"--create={output}", *images],
            check=True,
        )


def make_table(output: str, *fatbins: str) -> None:
    blobs, modules = [], []
    kernels: dict[str, int] = {}
    for index, path in enumerate(fatbins):
        image = Path(path).read_bytes()
        start = image.rindex(PTX_VERSION.encode())
        for name in re.findall(r"\.entry (\w+)\(", image[start:].decode()):
            if kernels.setdefault(name, index) != index:
                sys.exit(f"{path} and {fatbins[kernels[name]]} both have a kernel called {name}")
        # The digest makes this file change with the fatbin, which compiler caches do not read.
        blobs.append(
            f'__asm__(".pushsection .rodata; .balign 64; fatbin_{index}:"\n'
            f'\t"/* {hashlib.sha256(image).hexdigest()} */"\n'
            f'\t".incbin \\"{path}\\"; .byte 0; .popsection");\n'
            f'extern const char fatbin_{index}[] __attribute__((visibility("hidden")));\n'
        )
        modules.append(f"\t{{ fatbin_{index}, fatbin_{index} + {start} }},\n")
    rows = [f'\t{{ "{name}", {index} }},\n' for name, index in sorted(kernels.items())]
    Path(output).write_text(
        '#include "cudadrv/embed/embedded.h"\n\n'
        f"{''.join(blobs)}\n"
        f"const struct embedded_module embedded_modules[] = {{\n{''.join(modules)}}};\n"
        f"const size_t embedded_module_count = {len(modules)};\n\n"
        f"const struct embedded_kernel embedded_kernels[] = {{\n{''.join(rows)}}};\n"
        f"const size_t embedded_kernel_count = {len(rows)};\n"
    )


if __name__ == "__main__":
    if sys.argv[1] == "fatbin":
        make_fatbin(*sys.argv[2:])
    else:
        make_table(*sys.argv[2:])
