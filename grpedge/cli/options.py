"""Options that several commands share."""

from typing import Annotated

from typer import Option

ModelOption = Annotated[str, Option("--model", "-m", help="A model file, an export, or a bundled name such as steel.")]
BackendOption = Annotated[str, Option("--backend", help="auto, cpu, triton, cuda, tensorrt or torch.")]
PrecisionOption = Annotated[str, Option("--precision", help="auto, fp32, bf16, fp16 or int8. Used or refused.")]
SizeOption = Annotated[
    str | None, Option("--size", help="The longer side (640) or the canvas (480x640, height first).")
]
ConfOption = Annotated[float, Option("--conf", help="Keep detections that score above this.")]
IouOption = Annotated[float, Option("--iou", help="Within a class, drop a box that overlaps a better one by more.")]
BitDepthOption = Annotated[int | None, Option("--bit-depth", help="The bits that 16-bit pictures use, such as 12.")]
JsonOption = Annotated[bool, Option("--json", help="Print the result as JSON.")]
OverwriteOption = Annotated[bool, Option("--overwrite", help="Replace outputs that already exist.")]
