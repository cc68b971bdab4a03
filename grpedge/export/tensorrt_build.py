"""From our ONNX to a strongly typed engine, through TensorRT's Python API or as a trtexec command."""

import shlex
from pathlib import Path
from typing import Any

import onnx

from grpedge import cache
from grpedge.backends.tensorrt_library import engine_name, load_plugin, logger, machine, start
from grpedge.devices import Gpu
from grpedge.errors import GrpEdgeError
from grpedge.export.tensorrt_onnx import PLUGIN_NAME, Shapes

_CACHE_KIND = "tensorrt-timings"


def build_engine(trt: Any, network_onnx: onnx.ModelProto, shapes: Shapes, gpu: Gpu) -> bytes:
    """A plain engine for the current GPU, which is `gpu`. Its precisions are those of the ONNX file."""
    builder, log = start(trt, "Builder"), logger(trt)
    if any(node.op_type == PLUGIN_NAME for node in network_onnx.graph.node):
        load_plugin(builder, trt)
    # TensorRT 11 types every network strongly, and ignores the flag.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, log)
    if not parser.parse(network_onnx.SerializeToString()):
        errors = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise GrpEdgeError(f"TensorRT {trt.__version__} could not read the network: {errors}")
    network.name = engine_name(trt, gpu)

    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for name, shape in shapes.inputs.items():
        profile.set_shape(name, (1, *shape), (shapes.batch, *shape), (shapes.batch, *shape))
    config.add_optimization_profile(profile)
    key = machine(trt, gpu)
    timings = config.create_timing_cache(cache.recall(_CACHE_KIND, key) or b"")
    if timings is None or not config.set_timing_cache(timings, False):
        # It came from another driver or another GPU of the same name.
        timings = config.create_timing_cache(b"")
        config.set_timing_cache(timings, False)

    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise GrpEdgeError(f"{key} could not build the engine. {log.explain()}")
    cache.keep(_CACHE_KIND, key, bytes(config.get_timing_cache().serialize()))
    return bytes(plan)


def trtexec_line(onnx_path: Path, engine_path: Path, shapes: Shapes, plugin_library: str | None) -> str:
    """The command that does what `build_engine` does."""

    def profile(batch: int) -> str:
        return ",".join(f"{name}:{'x'.join(map(str, (batch, *shape)))}" for name, shape in shapes.inputs.items())

    return shlex.join(
        [
            "trtexec",
            f"--onnx={onnx_path}",
            f"--saveEngine={engine_path}",
            "--stronglyTyped",
            f"--minShapes={profile(1)}",
            f"--optShapes={profile(shapes.batch)}",
            f"--maxShapes={profile(shapes.batch)}",
            f"--timingCacheFile={engine_path.with_suffix('.timings')}",
            *([f"--dynamicPlugins={plugin_library}"] if plugin_library else []),
            # Its trial run would feed random regions, which the engine refuses.
            "--skipInference",
        ]
    )
