//! What each operator takes, and which function lowers it.

use tachylite_frontend::Value;
use tachylite_ir::{Norm, Reduction, ScalarOp};

use super::activation::activation;
use super::elementwise::{binary, formula, unary, variadic};
use super::microsoft::generation::{self, Architecture};
use super::microsoft::{diffusion, fused, packed, quantized};
use super::recurrent::{gru, lstm, rnn};
use super::reduction::reduce;
use super::*;

/// A row is a name, the most inputs, the attributes that the function reads, and the function with
/// any arguments that follow the node.
macro_rules! table {
    ($(
        $name:literal($inputs:expr $(, $attributes:expr)*)
            => $($function:ident)::+ $(($($argument:expr),*))?,
    )*) => {
        &[$(Operator {
            name: $name,
            inputs: $inputs,
            attributes: &[$($attributes),*],
            lowering: |node| $($function)::+(node $($(, $argument)*)?).into_items(),
        }),*]
    };
}

const ANY: usize = usize::MAX;

const WINDOW: &str = "auto_pad dilations kernel_shape pads strides";
const REDUCTION: &str = "axes keepdims noop_with_empty_axes";
const RECURRENCE: &str = "activation_alpha activation_beta activations clip direction hidden_size";
const GEMM: &str = "alpha transA transB";
const FUSED_CONV: &str = "activation activation_params group";
const NODES: &str = "base_values base_values_as_tensor nodes_falsenodeids nodes_featureids \
    nodes_missing_value_tracks_true nodes_modes nodes_nodeids nodes_treeids \
    nodes_truenodeids nodes_values nodes_values_as_tensor post_transform";
const EXPERTS: &str = "activation_alpha activation_beta activation_type k \
    normalize_routing_weights swiglu_fusion swiglu_limit swiglu_limit_after_activation \
    use_sparse_mixer";
const SEARCH: &str = "decoder decoder_start_token_id encoder eos_token_id init_decoder model_type \
    no_repeat_ngram_size pad_token_id vocab_size";
const SUPPORT: &str = "coefficients kernel_params kernel_type post_transform rho support_vectors";

/// In order of name.
pub(super) static TABLE: &[Operator] = table! {
    "Abs"(1) => unary(ScalarOp::Abs),
    "Acos"(1) => formula(Value::acos),
    "Acosh"(1) => formula(Value::acosh),
    "Add"(2, "axis") => binary(ScalarOp::Add),
    "Affine"(1, "alpha beta") => activation("Affine"),
    "AffineGrid"(2, "align_corners") => sampling::affine_grid,
    "And"(2, "axis") => binary(ScalarOp::And),
    "ArgMax"(1, "axis keepdims select_last_index") => selection::arg(Reduction::Max),
    "ArgMin"(1, "axis keepdims select_last_index") => selection::arg(Reduction::Min),
    "Asin"(1) => formula(Value::asin),
    "Asinh"(1) => formula(Value::asinh),
    "Atan"(1) => unary(ScalarOp::Atan),
    "Atanh"(1) => formula(Value::atanh),
    "Attention"(
        7,
        "is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode",
        "right_window_size scale softcap"
    ) => attention::attention,
    "AveragePool"(1, WINDOW, "ceil_mode count_include_pad") => pooling::average_pool,
    "BatchNormalization"(5, "epsilon is_test momentum spatial training_mode")
        => normalization::batch_normalization,
    "Bernoulli"(1, "dtype seed") => random::bernoulli,
    "BitCast"(1, "to") => elementwise::bit_cast,
    "BitShift"(2, "direction") => elementwise::bit_shift,
    "BitwiseAnd"(2) => binary(ScalarOp::And),
    "BitwiseNot"(1) => unary(ScalarOp::Not),
    "BitwiseOr"(2) => binary(ScalarOp::Or),
    "BitwiseXor"(2) => binary(ScalarOp::Xor),
    "BlackmanWindow"(1, "output_datatype periodic") => signal::window(&[0.42, -0.5, 0.08]),
    "Cast"(1, "round_mode saturate to") => elementwise::cast,
    "CastLike"(2, "round_mode saturate") => elementwise::cast_like,
    "CausalConvWithState"(4, "activation dilation") => causal_conv::causal_conv,
    "Ceil"(1) => elementwise::rounding(ScalarOp::Ceil),
    "Celu"(1, "alpha") => activation("Celu"),
    "CenterCropPad"(2, "axes") => rearrange::center_crop_pad,
    "Clip"(3, "max min") => elementwise::clip,
    "Col2Im"(3, "dilations pads strides") => rearrange::col2im,
    "Compress"(2, "axis") => moving(0, selection::compress),
    "Concat"(ANY, "axis") => moving(0, shape::concat),
    "ConcatFromSequence"(1, "axis new_axis") => sequence::concat,
    "Constant"(
        0,
        "sparse_value value value_float value_floats value_int value_ints value_string",
        "value_strings"
    ) => creation::constant,
    "ConstantOfShape"(1, "value") => creation::constant_of_shape,
    "Conv"(3, WINDOW, "group") => convolution::conv,
    "ConvInteger"(4, WINDOW, "group") => quantization::conv_integer,
    "ConvTranspose"(3, WINDOW, "group output_padding output_shape") => convolution::conv_transpose,
    "Cos"(1) => unary(ScalarOp::Cos),
    "Cosh"(1) => formula(Value::cosh),
    "Crop"(1, "border scale") => rearrange::crop,
    "CumProd"(2, "exclusive reverse") => reduction::cumulative(Reduction::Product),
    "CumSum"(2, "exclusive reverse") => reduction::cumulative(Reduction::Sum),
    "DFT"(3, "axis inverse onesided") => signal::dft,
    "DeformConv"(5, "dilations group kernel_shape offset_group pads strides")
        => sampling::deform_conv,
    "DepthToSpace"(1, "blocksize mode") => moving(0, rearrange::depth_to_space),
    "DequantizeLinear"(3, "axis block_size output_dtype") => quantization::dequantize,
    "DequantizePacked"(1, "format output_dtype shape") => packing::dequantize_packed,
    "Det"(1) => linear::determinant,
    "Div"(2, "axis") => binary(ScalarOp::Div),
    "Dropout"(3, "seed") => random::dropout,
    "DynamicQuantizeLinear"(1) => quantization::dynamic_quantize,
    "DynamicSlice"(4) => moving(0, shape::slice),
    "Einsum"(ANY, "equation") => linear::einsum,
    "Elu"(1, "alpha") => activation("Elu"),
    "Equal"(2, "axis") => binary(ScalarOp::Equal),
    "Erf"(1) => unary(ScalarOp::Erf),
    "Exp"(1) => unary(ScalarOp::Exp),
    "Expand"(2) => moving(0, shape::expand),
    "Expm1"(1) => formula(Value::expm1),
    "EyeLike"(1, "dtype k") => creation::eye_like,
    "Flatten"(1, "axis") => moving(0, shape::flatten),
    "Floor"(1) => elementwise::rounding(ScalarOp::Floor),
    "GRU"(6, RECURRENCE, "layout linear_before_reset") => gru,
    "Gather"(2, "axis") => moving(0, gather::gather),
    "GatherElements"(2, "axis") => moving(0, gather::gather_elements),
    "GatherND"(2, "batch_dims") => moving(0, gather::gather_nd),
    "GeGLU"(2, "approximate") => activation::geglu,
    "Gelu"(1, "approximate") => activation::gelu,
    "Gemm"(3, GEMM, "beta") => linear::gemm,
    "GlobalAveragePool"(1) => pooling::global(Reduction::Mean),
    "GlobalLpPool"(1, "p") => pooling::global_lp_pool,
    "GlobalMaxPool"(1) => pooling::global(Reduction::Max),
    "Greater"(2, "axis") => elementwise::swapped(ScalarOp::Less),
    "GreaterOrEqual"(2) => elementwise::swapped(ScalarOp::LessEqual),
    "GridSample"(2, "align_corners mode padding_mode") => sampling::grid_sample,
    "GroupNormalization"(3, "epsilon num_groups") => normalization::group_normalization,
    "GroupedMatMul"(4, "transB") => linear::grouped_matmul,
    "HammingWindow"(1, "alpha beta output_datatype periodic") => signal::hamming_window,
    "HannWindow"(1, "output_datatype periodic") => signal::window(&[0.5, -0.5]),
    "HardSigmoid"(1, "alpha beta") => activation("HardSigmoid"),
    "HardSwish"(1) => activation("HardSwish"),
    "Hardmax"(1, "axis") => softmax::hardmax,
    "Identity"(1) => control::identity,
    "If"(1, "else_branch then_branch") => control::branch,
    "ImageDecoder"(1, "pixel_format") => image::decode,
    "ImageScaler"(1, "bias scale") => normalization::image_scaler,
    "InstanceNormalization"(3, "epsilon") => normalization::instance_normalization,
    "IsInf"(1, "detect_negative detect_positive") => elementwise::is_inf,
    "IsNaN"(1) => elementwise::is_nan,
    "LRN"(1, "alpha beta bias size") => normalization::local_response,
    "LSTM"(8, RECURRENCE, "input_forget layout") => lstm(false),
    "LayerNormalization"(3, "axis epsilon stash_type") => normalization::layer_normalization,
    "LeakyRelu"(1, "alpha") => activation("LeakyRelu"),
    "Less"(2, "axis") => binary(ScalarOp::Less),
    "LessOrEqual"(2) => binary(ScalarOp::LessEqual),
    "LinearAttention"(6, "kv_num_heads q_num_heads scale update_rule v_num_heads")
        => linear_attention::linear_attention,
    "Log"(1) => softmax::log,
    "Log1p"(1) => formula(Value::log1p),
    "LogCumSumExp"(1, "axis") => reduction::log_cum_sum_exp,
    "LogSoftmax"(1, "axis") => softmax::log_softmax,
    "Loop"(ANY, "body") => control::while_loop,
    "LpNormalization"(1, "axis p") => normalization::lp_normalization,
    "LpPool"(1, WINDOW, "ceil_mode p") => pooling::lp_pool,
    "MatMul"(2) => linear::matmul,
    "MatMulInteger"(4) => quantization::matmul_integer,
    "Max"(ANY) => variadic(ScalarOp::Max),
    "MaxPool"(1, WINDOW, "ceil_mode storage_order") => pooling::max_pool,
    "MaxRoiPool"(2, "pooled_shape spatial_scale") => regions::max_roi_pool,
    "MaxUnpool"(3, "kernel_shape pads strides") => pooling::max_unpool,
    "Mean"(ANY) => elementwise::mean,
    "MeanVarianceNormalization"(1, "across_channels axes epsilon normalize_variance")
        => normalization::mean_variance_normalization,
    "MelWeightMatrix"(5, "output_datatype") => signal::mel_weight_matrix,
    "MemcpyFromHost"(1) => control::identity,
    "MemcpyToHost"(1) => control::identity,
    "Min"(ANY) => variadic(ScalarOp::Min),
    "Mish"(1) => activation("Mish"),
    "Mod"(2, "fmod") => elementwise::modulo,
    "Mul"(2, "axis") => binary(ScalarOp::Mul),
    "Multinomial"(1, "dtype sample_size seed") => random::multinomial,
    "Neg"(1) => unary(ScalarOp::Neg),
    "NegativeLogLikelihoodLoss"(3, "ignore_index reduction") => softmax::negative_log_likelihood,
    "NonMaxSuppression"(5, "center_point_box") => selection::non_max_suppression,
    "NonZero"(1) => selection::non_zero,
    "Not"(1) => unary(ScalarOp::Not),
    "OneHot"(3, "axis") => moving(2, creation::one_hot),
    "Optional"(1) => sequence::optional,
    "OptionalGetElement"(1) => sequence::get_element,
    "OptionalHasElement"(1) => sequence::has_element,
    "Or"(2, "axis") => binary(ScalarOp::Or),
    "PRelu"(2) => activation::prelu,
    "Pack"(1, "axis bits group_size output_type radix") => packing::pack,
    "Pad"(4, "mode pads value") => rearrange::pad,
    "ParametricSoftplus"(1, "alpha beta") => activation("ParametricSoftplus"),
    "Pow"(2, "axis") => elementwise::pow,
    "QLinearConv"(9, WINDOW, "group") => quantization::linear_conv,
    "QLinearMatMul"(8) => quantization::linear_matmul,
    "QuantizeLinear"(3, "axis block_size output_dtype precision saturate")
        => quantization::quantize,
    "RMSNormalization"(2, "axis epsilon stash_type") => normalization::rms_normalization,
    "RNN"(6, RECURRENCE, "layout") => rnn,
    "RandomNormal"(0, "dtype mean scale seed shape") => random::normal,
    "RandomNormalLike"(1, "dtype mean scale seed") => random::normal,
    "RandomUniform"(0, "dtype high low seed shape") => random::uniform,
    "RandomUniformLike"(1, "dtype high low seed") => random::uniform,
    "Range"(3) => creation::range,
    "Reciprocal"(1) => elementwise::reciprocal,
    "ReduceL1"(2, REDUCTION) => reduction::l1,
    "ReduceL2"(2, REDUCTION) => reduction::l2,
    "ReduceLogSum"(2, REDUCTION) => reduction::log_sum,
    "ReduceLogSumExp"(2, REDUCTION) => reduction::log_sum_exp,
    "ReduceMax"(2, REDUCTION) => reduce(Reduction::Max),
    "ReduceMean"(2, REDUCTION) => reduce(Reduction::Mean),
    "ReduceMin"(2, REDUCTION) => reduce(Reduction::Min),
    "ReduceProd"(2, REDUCTION) => reduce(Reduction::Product),
    "ReduceSum"(2, REDUCTION) => reduce(Reduction::Sum),
    "ReduceSumSquare"(2, REDUCTION) => reduction::sum_square,
    "RegexFullMatch"(1, "pattern") => text::full_match,
    "Relu"(1) => elementwise::relu,
    "Reshape"(2, "allowzero shape") => moving(0, shape::reshape),
    "Resize"(
        4,
        "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside",
        "extrapolation_value keep_aspect_ratio_policy mode nearest_mode"
    ) => resize::resize,
    "ReverseSequence"(2, "batch_axis time_axis") => moving(0, rearrange::reverse_sequence),
    "RoiAlign"(
        3,
        "coordinate_transformation_mode mode output_height output_width sampling_ratio",
        "spatial_scale"
    ) => regions::roi_align,
    "RotaryEmbedding"(4, "interleaved num_heads rotary_embedding_dim")
        => attention::rotary_embedding,
    "Round"(1) => elementwise::rounding(ScalarOp::Round),
    "STFT"(4, "onesided") => signal::stft,
    "Scale"(1, "scale") => activation("Scale"),
    "ScaledTanh"(1, "alpha beta") => activation("ScaledTanh"),
    "Scan"(
        ANY,
        "body directions num_scan_inputs scan_input_axes scan_input_directions scan_output_axes",
        "scan_output_directions"
    ) => control::scan,
    "Scatter"(3, "axis") => moving(0, gather::scatter_elements),
    "ScatterElements"(3, "axis reduction") => moving(0, gather::scatter_elements),
    "ScatterND"(3, "reduction") => moving(0, gather::scatter_nd),
    "Selu"(1, "alpha gamma") => activation("Selu"),
    "SequenceAt"(2) => sequence::at,
    "SequenceConstruct"(ANY) => sequence::construct,
    "SequenceEmpty"(0) => sequence::construct,
    "SequenceErase"(2) => sequence::erase,
    "SequenceInsert"(3) => sequence::insert,
    "SequenceLength"(1) => sequence::length,
    "SequenceMap"(ANY, "body") => sequence::map,
    "Shape"(1, "end start") => shape::shape,
    "Shrink"(1, "bias lambd") => activation::shrink,
    "Sigmoid"(1) => unary(ScalarOp::Sigmoid),
    "Sign"(1) => unary(ScalarOp::Sign),
    "SimplifiedLayerNormalization"(2, "axis epsilon stash_type")
        => normalization::rms_normalization,
    "Sin"(1) => unary(ScalarOp::Sin),
    "Sinh"(1) => formula(Value::sinh),
    "Size"(1) => shape::size,
    "Slice"(5, "axes ends starts") => moving(0, shape::slice),
    "Softmax"(1, "axis") => softmax::softmax,
    "SoftmaxCrossEntropyLoss"(3, "ignore_index reduction") => softmax::softmax_cross_entropy,
    "Softplus"(1) => activation("Softplus"),
    "Softsign"(1) => activation("Softsign"),
    "SpaceToDepth"(1, "blocksize mode") => moving(0, rearrange::space_to_depth),
    "Split"(2, "axis num_outputs split") => moving(0, shape::split),
    "SplitToSequence"(2, "axis keepdims") => sequence::split,
    "Sqrt"(1) => unary(ScalarOp::Sqrt),
    "Squeeze"(2, "axes") => moving(0, shape::squeeze),
    "StringConcat"(2) => text::concat,
    "StringNormalizer"(1, "case_change_action is_case_sensitive locale stopwords")
        => text::normalize,
    "StringSplit"(1, "delimiter maxsplit") => text::split,
    "Sub"(2, "axis") => binary(ScalarOp::Sub),
    "Sum"(ANY) => elementwise::sum,
    "SwiGLU"(2, "alpha") => activation::swiglu,
    "Swish"(1, "alpha") => activation("Swish"),
    "Tan"(1) => formula(Value::tan),
    "Tanh"(1) => unary(ScalarOp::Tanh),
    "TensorScatter"(3, "axis mode") => moving(0, gather::tensor_scatter),
    "TfIdfVectorizer"(
        1,
        "max_gram_length max_skip_count min_gram_length mode ngram_counts ngram_indexes",
        "pool_int64s pool_strings weights"
    ) => text::tf_idf,
    "ThresholdedRelu"(1, "alpha") => activation("ThresholdedRelu"),
    "Tile"(3) => moving(0, shape::tile),
    "TopK"(2, "axis k largest") => selection::top_k,
    "Transpose"(1, "perm") => moving(0, shape::transpose),
    "Trilu"(2, "upper") => creation::trilu,
    "Unique"(1, "axis sorted") => selection::unique,
    "Unpack"(2, "axis bits group_size radix") => packing::unpack,
    "Unsqueeze"(2, "axes") => moving(0, shape::unsqueeze),
    "Upsample"(2, "mode scales") => resize::resize,
    "Where"(3) => moving(1, elementwise::select),
    "Xor"(2, "axis") => binary(ScalarOp::Xor),
    "ai.onnx.ml.ArrayFeatureExtractor"(2) => ml::features::extract,
    "ai.onnx.ml.Binarizer"(1, "threshold") => ml::features::binarize,
    "ai.onnx.ml.CastMap"(1, "cast_to map_form max_map") => ml::maps::cast,
    "ai.onnx.ml.CategoryMapper"(1, "cats_int64s cats_strings default_int64 default_string")
        => ml::labels::map_categories,
    "ai.onnx.ml.DictVectorizer"(1, "int64_vocabulary string_vocabulary") => ml::maps::vectorize,
    "ai.onnx.ml.FeatureVectorizer"(ANY, "inputdimensions") => ml::features::vectorize,
    "ai.onnx.ml.Imputer"(
        1,
        "imputed_value_floats imputed_value_int64s replaced_value_float replaced_value_int64"
    ) => ml::features::impute,
    "ai.onnx.ml.LabelEncoder"(
        1,
        "classes_strings default_float default_int64 default_string default_tensor keys_floats",
        "keys_int64s keys_strings keys_tensor values_floats values_int64s values_strings",
        "values_tensor"
    ) => ml::labels::encode,
    "ai.onnx.ml.LinearClassifier"(
        1,
        "classlabels_ints classlabels_strings coefficients intercepts post_transform"
    ) => ml::linear_classifier,
    "ai.onnx.ml.LinearRegressor"(1, "coefficients intercepts post_transform targets")
        => ml::linear_regressor,
    "ai.onnx.ml.Normalizer"(1, "norm") => ml::features::normalize,
    "ai.onnx.ml.OneHotEncoder"(1, "cats_int64s cats_strings zeros") => ml::labels::one_hot,
    "ai.onnx.ml.SVMClassifier"(
        1, SUPPORT,
        "classlabels_ints classlabels_strings prob_a prob_b vectors_per_class"
    ) => ml::support_vectors::classifier,
    "ai.onnx.ml.SVMRegressor"(1, SUPPORT, "n_supports one_class") => ml::support_vectors::regressor,
    "ai.onnx.ml.Scaler"(1, "offset scale") => ml::features::scale,
    "ai.onnx.ml.TreeEnsemble"(
        1,
        "aggregate_function leaf_targetids leaf_weights membership_values n_targets",
        "nodes_falseleafs nodes_falsenodeids nodes_featureids nodes_missing_value_tracks_true",
        "nodes_modes nodes_splits nodes_trueleafs nodes_truenodeids post_transform tree_roots"
    ) => ml::trees::ensemble,
    "ai.onnx.ml.TreeEnsembleClassifier"(
        1, NODES,
        "class_ids class_nodeids class_treeids class_weights class_weights_as_tensor",
        "classlabels_int64s classlabels_strings"
    ) => ml::trees::classifier,
    "ai.onnx.ml.TreeEnsembleRegressor"(
        1, NODES,
        "aggregate_function n_targets target_ids target_nodeids target_treeids target_weights",
        "target_weights_as_tensor"
    ) => ml::trees::regressor,
    "ai.onnx.ml.ZipMap"(1, "classlabels_int64s classlabels_strings") => ml::maps::zip,
    "ai.onnx.preview.FlexAttention"(3, "prob_mod scale score_mod softmax_precision")
        => attention::flex_attention,
    "ai.onnx.preview.training.Adagrad"(ANY, "decay_factor epsilon norm_coefficient")
        => training::adagrad,
    "ai.onnx.preview.training.Adam"(
        ANY,
        "alpha beta epsilon norm_coefficient norm_coefficient_post"
    ) => training::adam,
    "ai.onnx.preview.training.Momentum"(ANY, "alpha beta mode norm_coefficient")
        => training::momentum,
    "com.microsoft.Attention"(
        7,
        "do_rotary mask_filter_value num_heads past_present_share_buffer qkv_hidden_sizes scale",
        "unidirectional"
    ) => microsoft::attention::attention,
    "com.microsoft.BeamSearch"(12, SEARCH, "early_stopping")
        => generation::beam_search(Architecture::Gpt),
    "com.microsoft.BiasAdd"(3) => diffusion::bias_add,
    "com.microsoft.BiasDropout"(5, "seed") => fused::bias_dropout,
    "com.microsoft.BiasGelu"(2) => activation::biased(ScalarOp::Gelu),
    "com.microsoft.BiasSoftmax"(2, "axis is_inner_broadcast") => fused::bias_softmax,
    "com.microsoft.BiasSplitGelu"(2) => diffusion::bias_split_gelu,
    "com.microsoft.CDist"(2, "metric") => linear::distances,
    "com.microsoft.CausalConvWithState"(
        4,
        "activation channels_last dilation input_channel_offset input_channels ndim",
        "state_channels_last state_length state_update_capacity state_window"
    ) => causal_conv::causal_conv,
    "com.microsoft.ConvTransposeWithDynamicPads"(4, WINDOW, "group output_padding")
        => convolution::conv_transpose_with_dynamic_pads,
    "com.microsoft.CropAndResize"(4, "extrapolation_value mode") => regions::crop_and_resize,
    "com.microsoft.DecoderMaskedMultiHeadAttention"(
        11,
        "mask_filter_value num_heads output_qk past_present_share_buffer scale"
    ) => microsoft::attention::decoder_multi_head_attention,
    "com.microsoft.DecoderMaskedSelfAttention"(
        9,
        "do_rotary mask_filter_value num_heads past_present_share_buffer scale"
    ) => microsoft::attention::decoder_self_attention,
    "com.microsoft.DequantizeLinear"(3, "axis") => quantization::dequantize,
    "com.microsoft.DynamicQuantizeLSTM"(12, RECURRENCE, "input_forget")
        => lstm(true),
    "com.microsoft.DynamicQuantizeMatMul"(5) => quantized::dynamic_matmul,
    "com.microsoft.DynamicTimeWarping"(1) => microsoft::time_warping::cheapest_path,
    "com.microsoft.EmbedLayerNormalization"(9, "epsilon") => fused::embed_normalization,
    "com.microsoft.ExpandDims"(2) => moving(0, shape::unsqueeze),
    "com.microsoft.FastGelu"(2) => activation::biased(ScalarOp::GeluTanh),
    "com.microsoft.FusedConv"(4, WINDOW, FUSED_CONV) => fused::conv,
    "com.microsoft.FusedGemm"(
        3, GEMM,
        "activation activation_alpha activation_beta activation_gamma beta"
    ) => fused::gemm,
    "com.microsoft.FusedMatMul"(2, GEMM, "transBatchA transBatchB") => fused::matmul,
    "com.microsoft.FusedMatMulActivation"(
        2, GEMM,
        "activation activation_alpha activation_axis activation_beta activation_gamma",
        "transBatchA transBatchB"
    ) => fused::matmul_activation,
    "com.microsoft.GatedAdd"(4) => microsoft::gated::add,
    "com.microsoft.GatedRMSNorm"(3, "activation epsilon") => microsoft::gated::rms_norm,
    "com.microsoft.GatedRelativePositionBias"(7, "num_heads") => microsoft::position_bias::gated,
    "com.microsoft.GatherBlockQuantized"(4, "bits block_size gather_axis quantize_axis")
        => quantized::gather_block_quantized,
    "com.microsoft.GatherND"(2) => moving(0, gather::gather_nd),
    "com.microsoft.Gelu"(1) => unary(ScalarOp::Gelu),
    "com.microsoft.GemmFastGelu"(3) => fused::matmul_gelu,
    "com.microsoft.GreedySearch"(7, SEARCH) => generation::greedy_search,
    "com.microsoft.GridSample"(2, "align_corners mode padding_mode") => sampling::grid_sample,
    "com.microsoft.GroupNorm"(3, "activation channels_last epsilon groups")
        => diffusion::group_norm,
    "com.microsoft.GroupQueryAttention"(
        17,
        "causal do_rotary k_norm_epsilon k_quant_type kv_cache_bit_width kv_num_heads",
        "local_window_size num_heads q_norm_epsilon qk_norm_epsilon qk_output rotary_interleaved",
        "scale sliding_window_cache smooth_softmax softcap v_quant_type"
    ) => microsoft::grouped_query::attention,
    "com.microsoft.Inverse"(1) => linear::inverse,
    "com.microsoft.LinearAttention"(6, "kv_num_heads q_num_heads scale state_window update_rule")
        => linear_attention::linear_attention,
    "com.microsoft.LinearAttentionGate"(4) => microsoft::gated::decay_and_rate,
    "com.microsoft.MRotaryEmbedding"(
        4,
        "interleaved mrope_layout mrope_section num_heads rotary_embedding_dim scale"
    ) => microsoft::rotary::multimodal_embedding,
    "com.microsoft.MatMulBnb4"(3, "K N block_size quant_type transB") => quantized::matmul_bnb4,
    "com.microsoft.MatMulInteger16"(2) => quantization::matmul_integer,
    "com.microsoft.MatMulIntegerToFloat"(7) => quantized::matmul_to_float,
    "com.microsoft.MatMulNBits"(6, "K N bits block_size weight_prepacked")
        => quantized::matmul_n_bits,
    "com.microsoft.MatMulNBitsMlp"(9, "K N activation bits block_size epsilon")
        => quantized::gated_projection,
    "com.microsoft.MatMulNBitsQkv"(12, "K Nkv Nq bits block_size epsilon")
        => quantized::query_key_value,
    "com.microsoft.MoE"(8, EXPERTS) => microsoft::experts::plain,
    "com.microsoft.MultiHeadAttention"(10, "mask_filter_value num_heads scale unidirectional")
        => microsoft::attention::multi_head_attention,
    "com.microsoft.MurmurHash3"(1, "positive seed") => text::murmur_hash,
    "com.microsoft.NGramRepeatBlock"(2, "ngram_size") => generation::block_repeats,
    "com.microsoft.NhwcConv"(3, WINDOW, "group") => diffusion::conv,
    "com.microsoft.NhwcFusedConv"(4, WINDOW, FUSED_CONV) => fused::conv_channels_last,
    "com.microsoft.NhwcMaxPool"(1, WINDOW, "ceil_mode") => quantized::max_pool_channels_last,
    "com.microsoft.PackedAttention"(6, "num_heads qkv_hidden_sizes scale") => packed::attention,
    "com.microsoft.PackedMultiHeadAttention"(7, "mask_filter_value num_heads scale")
        => packed::multi_head_attention,
    "com.microsoft.Pad"(3, "mode") => rearrange::pad,
    "com.microsoft.QAttention"(
        9,
        "do_rotary mask_filter_value num_heads past_present_share_buffer scale unidirectional"
    ) => microsoft::attention::quantized_attention,
    "com.microsoft.QEmbedLayerNormalization"(18, "epsilon") => quantized::embed_normalization,
    "com.microsoft.QGemm"(9, GEMM) => quantized::gemm,
    "com.microsoft.QLinearAdd"(8) => quantized::binary(ScalarOp::Add),
    "com.microsoft.QLinearAveragePool"(
        5,
        "auto_pad ceil_mode channels_last count_include_pad kernel_shape pads strides"
    ) => quantized::average_pool(false),
    "com.microsoft.QLinearConcat"(ANY, "axis") => quantized::concat,
    "com.microsoft.QLinearConv"(9, WINDOW, "channels_last group") => quantization::linear_conv,
    "com.microsoft.QLinearGlobalAveragePool"(5, "channels_last") => quantized::average_pool(true),
    "com.microsoft.QLinearLeakyRelu"(5, "alpha") => quantized::activation("LeakyRelu"),
    "com.microsoft.QLinearMul"(8) => quantized::binary(ScalarOp::Mul),
    "com.microsoft.QLinearSigmoid"(5) => quantized::activation("Sigmoid"),
    "com.microsoft.QLinearSoftmax"(5, "axis opset") => quantized::softmax,
    "com.microsoft.QLinearWhere"(9) => quantized::select,
    "com.microsoft.QMoE"(
        21, EXPERTS,
        "block_size expert_weight_bits fc1_expert_weight_bits fc2_expert_weight_bits",
        "fc3_expert_weight_bits quant_type weights_prepacked"
    ) => microsoft::experts::quantized,
    "com.microsoft.QuantizeLinear"(3, "axis") => quantization::quantize,
    "com.microsoft.QuickGelu"(1, "alpha") => activation("QuickGelu"),
    "com.microsoft.Range"(3) => creation::range,
    "com.microsoft.RelativePositionBias"(3, "is_bidirectional max_distance")
        => microsoft::position_bias::relative_position_bias,
    "com.microsoft.RemovePadding"(2) => packed::remove_padding,
    "com.microsoft.RestorePadding"(2) => packed::restore_padding,
    "com.microsoft.RotaryEmbedding"(4, "interleaved num_heads rotary_embedding_dim")
        => microsoft::rotary::embedding,
    "com.microsoft.Sampling"(
        9, SEARCH,
        "custom filter_value min_tokens_to_keep presence_penalty temperature top_p"
    ) => generation::sampling,
    "com.microsoft.SkipGroupNorm"(5, "activation channels_last epsilon groups")
        => diffusion::skip_group_norm,
    "com.microsoft.SkipLayerNormalization"(5, "epsilon") => fused::skip_normalization(Norm::Layer),
    "com.microsoft.SkipSimplifiedLayerNormalization"(4, "epsilon")
        => fused::skip_normalization(Norm::Rms),
    "com.microsoft.SwiGLU"(2, "activation_alpha activation_beta limit round_activation")
        => fused::swiglu,
    "com.microsoft.Tokenizer"(1, "mark mincharnum pad_value separators tokenexp")
        => text::tokenize,
    "com.microsoft.TransposeMatMul"(2, GEMM) => fused::matmul,
    "com.microsoft.Trilu"(2, "upper") => creation::trilu,
    "com.microsoft.UnfoldTensor"(1, "dim size step") => moving(0, rearrange::unfold),
    "com.microsoft.Unique"(1) => selection::unique_in_order,
    "com.microsoft.WhisperBeamSearch"(
        15, SEARCH,
        "beginning_timestamp_token_id early_stopping no_speech_token_id no_timestamps_token_id",
        "start_of_lm_token_id transcribe_token_id translate_token_id"
    ) => generation::beam_search(Architecture::Whisper),
    "com.microsoft.nchwc.AveragePool"(1, WINDOW, "ceil_mode count_include_pad")
        => pooling::average_pool,
    "com.microsoft.nchwc.Conv"(4, WINDOW, FUSED_CONV) => nchwc::conv,
    "com.microsoft.nchwc.GlobalAveragePool"(1) => pooling::global(Reduction::Mean),
    "com.microsoft.nchwc.GlobalMaxPool"(1) => pooling::global(Reduction::Max),
    "com.microsoft.nchwc.MaxPool"(1, WINDOW, "ceil_mode storage_order") => pooling::max_pool,
    "com.microsoft.nchwc.ReorderInput"(1, "channels_last") => nchwc::reorder_input,
    "com.microsoft.nchwc.ReorderOutput"(1, "channels channels_last") => nchwc::reorder_output,
    "com.microsoft.nchwc.Upsample"(1, "coordinate_transformation_mode mode scales")
        => resize::upsample_by_factors,
};

#[cfg(test)]
mod tests {
    #[test]
    fn the_table_is_in_order() {
        assert!(super::operator_names().is_sorted_by(|left, right| left < right));
    }
}
