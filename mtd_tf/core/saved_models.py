"""Reading a SavedModel's files without loading it, and the operations that a foreign one may hold."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mtd_tf.core.errors import InputError

_NAMES = """
Abs Acos Acosh Add AddN AddV2 All Angle Any ApproximateEqual ApproxTopK ArgMax ArgMin Asin Asinh Atan Atan2 Atanh
BatchMatMul BatchMatMulV2 BatchMatMulV3 Betainc Bincount Bucketize Cast Ceil Cholesky ClipByValue Complex
ComplexAbs Conj Cos Cosh Cross Cumprod Cumsum CumulativeLogsumexp DenseBincount Digamma Div DivNoNan Einsum Equal
Erf Erfc Erfinv EuclideanNorm Exp Expm1 Floor FloorDiv FloorMod Greater GreaterEqual HistogramFixedWidth Imag Inv
IsFinite IsInf IsNan Less LessEqual Lgamma LinSpace Log Log1p LogicalAnd LogicalNot LogicalOr LowerBound MatMul Max
Maximum Mean Min Minimum Mod Mul MulNoNan Ndtri Neg NextAfter NotEqual Pow Prod Qr Range Real RealDiv Reciprocal
Rint Round Rsqrt Select SelectV2 SelfAdjointEigV2 Sigmoid Sign Sin Sinh Sqrt Square SquaredDifference Sub Sum Svd
Tan Tanh TruncateDiv TruncateMod UpperBound Xdivy Xlog1py Xlogy
BitwiseAnd BitwiseOr BitwiseXor Invert LeftShift PopulationCount RightShift
FFT FFT2D FFT3D IFFT IFFT2D IFFT3D IRFFT IRFFT2D IRFFT3D RFFT RFFT2D RFFT3D AudioSpectrogram Mfcc DecodeWav

BatchToSpace BatchToSpaceND Bitcast BroadcastArgs BroadcastTo CheckNumerics CheckNumericsV2 Concat ConcatV2
ConjugateTranspose Const DenseToDenseSetOperation DepthToSpace Dequantize Diag DiagPart DynamicPartition
DynamicStitch EditDistance Empty EnsureShape ExpandDims Fill Fingerprint Gather GatherNd GatherV2 Identity IdentityN
InvertPermutation ListDiff MirrorPad OneHot OnesLike Pack Pad PadV2 ParallelDynamicStitch Placeholder
PlaceholderWithDefault PreventGradient Rank Reshape Reverse ReverseSequence ReverseV2 Roll ScatterNd Shape ShapeN
Size Slice Snapshot SpaceToBatch SpaceToBatchND SpaceToDepth Split SplitV Squeeze StopGradient StridedSlice
TensorStridedSliceUpdate Tile Transpose Unique UniqueV2 UniqueWithCounts UniqueWithCountsV2 Unpack UnravelIndex
Where ZerosLike

BiasAdd BiasAddV1 BlockLSTM BlockLSTMV2 CTCBeamSearchDecoder CTCGreedyDecoder DataFormatDimMap DataFormatVecPermute
Dilation2D Elu InTopK InTopKV2 L2Loss LeakyRelu LogSoftmax LRN NthElement Relu Relu6 Selu Softmax
SoftmaxCrossEntropyWithLogits Softplus Softsign TopK TopKV2

AdjustContrastv2 AdjustHue AdjustSaturation CombinedNonMaxSuppression CropAndResize DecodeAndCropJpeg DecodeBmp
DecodeGif DecodeImage DecodeJpeg DecodePng DecodeWebP EncodeJpeg EncodeJpegVariableQuality EncodePng ExtractGlimpseV2
ExtractImagePatches ExtractJpegShape ExtractVolumePatches HSVToRGB RGBToHSV ScaleAndTranslate

AsString DecodeBase64 DecodeCompressed DecodeCSV DecodePaddedRaw DecodeRaw EncodeBase64 ParseExample ParseExampleV2
ParseSingleExample ParseTensor ReduceJoin RegexFullMatch RegexReplace StaticRegexFullMatch StaticRegexReplace Substr

Assert Case Enter Exit FakeParam If LoopCond Merge NextIteration NoOp PartitionedCall StatefulPartitionedCall Switch
ToBool While EmptyTensorList

Assign AssignAddVariableOp AssignSubVariableOp AssignVariableOp DestroyResourceOp DisableCopyOnRead
IsVariableInitialized ReadVariableOp ResourceGather ResourceGatherNd VarHandleOp Variable VariableShape VariableV2
VarIsInitializedOp AnonymousHashTable HashTable HashTableV2 InitializeTable InitializeTableV2 MutableDenseHashTableV2
MutableHashTableOfTensorsV2 MutableHashTableV2

Multinomial NonDeterministicInts RandomGamma RandomPoissonV2 RandomShuffle RandomStandardNormal RandomUniform
RandomUniformInt RngReadAndSkip Timestamp TruncatedNormal
"""
_PURE = frozenset(_NAMES.split())
_FAMILIES = tuple(
    """AvgPool Conv CudnnRNN DepthwiseConv FakeQuant FusedBatchNorm ImageProjectiveTransform LookupTable Matrix MaxPool
    NonMaxSuppression Optional Quantize Ragged Resize Segment Sparse Stateless String TensorArray TensorList
    TensorScatter Unicode UnsortedSegment""".split()  # noqa: SIM905
)
CLASSES_FILE = "assets.extra/classes.json"
BOOLEANS_FILE = "assets.extra/booleans.json"
_SAVER_OPS = ("SaveV2", "MergeV2Checkpoints", "ShardedFilename")

_Part = tuple[str, str]
"""A "node" or a "function" of a graph, and its name."""


def is_pure(op: str) -> bool:
    """Whether an operation only computes, or changes the model's own variables and tables in memory."""
    return op in _PURE or (op.startswith(_FAMILIES) and "Dataset" not in op)


def version_numbers(base: Path) -> list[int]:
    folders = (entry for entry in base.iterdir() if entry.is_dir()) if base.is_dir() else ()
    return sorted(int(entry.name) for entry in folders if entry.name.isascii() and entry.name.isdigit())


def saved_model_in(path: Path) -> Path | None:
    """`path` if it is a SavedModel, or else the newest version under it."""
    newest = [path / str(number) for number in version_numbers(path)[-1:]]
    return next((folder for folder in (path, *newest) if (folder / "saved_model.pb").is_file()), None)


def _meta_graphs(path: Path) -> Any:
    from google.protobuf.message import DecodeError
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    try:
        return SavedModel.FromString((path / "saved_model.pb").read_bytes()).meta_graphs
    except DecodeError:
        raise InputError(f"{path / 'saved_model.pb'} is damaged. Export the model again.") from None


def refuse_impure(path: Path) -> None:
    """Refuses a SavedModel that holds any operation not known to be pure, outside its own saver."""
    if impure := sorted({op for meta in _meta_graphs(path) for op in _impure_ops(meta)}):
        raise InputError(
            f"{path} is not loaded, because it may run code or touch files: {', '.join(impure)}. "
            "If you trust it, load it in Python with keras.layers.TFSMLayer and give that to mtd_tf.audit."
        )


def _impure_ops(meta: Any) -> set[str]:
    """Every SavedModel has a saver. Loading never runs its save half, so that half may write files, and the
    restore half may read them, as long as nothing else leads into them."""
    ops, needs = _parts(meta.graph_def)

    def reached(starts: Iterable[_Part]) -> set[_Part]:
        found, pending = set(), list(starts)
        while pending:
            if (part := pending.pop()) not in found:
                found.add(part)
                pending.extend(needs[part])
        return found

    saving = reached([_node(meta.saver_def.save_tensor_name)])
    restoring = reached([_node(meta.saver_def.restore_op_name)])
    live = reached((set(ops) - saving - restoring) | _entry_points(meta, saving | restoring))
    return {
        op
        for parts, allowed in ((live, ()), (restoring, ("RestoreV2",)), (saving, _SAVER_OPS))
        for part in parts
        for op in ops[part]
        if not is_pure(op) and op not in allowed
    }


def _node(tensor: str) -> _Part:
    return "node", tensor.removeprefix("^").partition(":")[0]


def _parts(graph: Any) -> tuple[dict[_Part, set[str]], dict[_Part, set[_Part]]]:
    """For each top-level node and each function: its operations, and the parts that running it runs."""
    ops: dict[_Part, set[str]] = defaultdict(set)
    needs: dict[_Part, set[_Part]] = defaultdict(set)
    owned = [(("node", node.name), node) for node in graph.node]
    owned += [(("function", f.signature.name), node) for f in graph.library.function for node in f.node_def]
    for part, node in owned:
        ops[part].add(node.op)
        needs[part] |= {("function", name) for name in (node.op, *_functions_in(node.attr))}
        if part[0] == "node":
            needs[part].update(map(_node, node.input))
    return ops, needs


def _functions_in(attributes: Any) -> Iterator[str]:
    for value in attributes.values():
        for function in (value.func, *value.list.func):
            if function.name:
                yield function.name
                yield from _functions_in(function.attr)


def _entry_points(meta: Any, saver: set[_Part]) -> set[_Part]:
    """What a loader or a caller can run by name."""
    library, objects = meta.graph_def.library, meta.object_graph_def
    called = {*objects.concrete_functions, *re.findall(r'"([^"]*)"', "".join(map(str, objects.nodes)))}
    called |= {entry.gradient_func for entry in (*library.gradient, *library.registered_gradients)}
    called |= {f.signature.name for f in library.function if "api_implements" in f.attr}
    signatures = "".join(map(str, meta.signature_def.values()))
    listed = b"".join(v.SerializeToString() for key, v in meta.collection_def.items() if key != "savers")
    return (
        {("function", name) for name in called}
        | set(map(_node, re.findall(r'name: "([^"]*)"', signatures)))
        | {(kind, name) for kind, name in saver if kind == "node" and name.encode() in listed}
    )


def stored_class_names(path: Path) -> list[str] | None:
    file = path / CLASSES_FILE
    return json.loads(file.read_bytes()) if file.is_file() else None
