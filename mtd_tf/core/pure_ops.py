"""The TensorFlow operations that a foreign SavedModel may hold. None touches a file, the network or Python."""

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


def is_pure(op: str) -> bool:
    """Whether an operation only computes, or changes the model's own variables and tables in memory."""
    return op in _PURE or (op.startswith(_FAMILIES) and "Dataset" not in op)
