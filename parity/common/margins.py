"""Every margin that can change a verdict or a detection floor, with its reason.

Each heading names what set the margins under it, and so what to run after changing one. Limits on time, memory and the
length of messages stay with the code that they limit, and so do the guesses of a diagnosis.
"""

# The budget, which is the largest of the next three. Set by `python -m benchmarks.verdicts`.

ROUNDING_UNITS = 2.0
"""Both sides round their result, and may round it in opposite directions."""
OVER_OWN_ERROR = 2.5
"""Another order of the same operations errs about as much as the reference does, and seldom twice as much."""
OVER_WORST_SAMPLE = 3.0
"""A few rounding samples do not reach the tail that thousands of examples do."""
PEAK, FEW_VALUES = 1.5, 4
"""The worst element is a noisier statistic than the RMS, so its budget is wider. So is the RMS of a few values."""
SATURATION_UNITS = 8
"""Where a function saturates, its gradient is a difference of terms as large as the incoming gradient."""
FEW_ROUNDINGS_HALF, FEW_ROUNDINGS_FULL = 4, 256
"""A result within so many units of the reference's own shows something, even where the truth is no guide."""
FILL_SIZE, FILL_GAP = 2.0**13, 2.0**6
"""The fill value of an additive mask is at least this large, and this many times larger than any value beside it."""

# Small rows and channels, which are judged at their own scale. Set by `benchmarks.verdicts` and `benchmarks.operators`.

SMALL_SLICE, SHORTEST_SLICE = 0.25, 4
"""A slice is small when its RMS is below this share of the tensor's. One with fewer elements is too noisy to judge."""
OVER_SLICE_NOISE = 4.0
"""One slice may exceed its noise by this factor, and many together by hardly any."""
CANCELLING_SLICE = 4.0
"""A slice whose share of noise is this many times the tensor's is small by cancellation, and not by its scale."""
LEAST_SLICE_SHARE = 1e-3
"""Another algorithm may spread the error of the large slices over all, so this share of a slice is always allowed."""

# Rounding samples. Set by `benchmarks.verdicts` and `benchmarks.operators`.

MOST_SAMPLES = 32
STEADY_SAMPLES, STEADY_EXCESS, UNSTEADY_EXCESS = 1.25, 1.5, 20
"""Samples that differ by less than the first factor cannot grow to cover the second. Others cannot cover the third."""
TERMS_PER_ROUNDING = 8
"""A sum of n terms errs like n/2 roundings one by one, and like log n in a tree. This admits the worst order."""
LONG_MEAN = 256
"""A norm's mean over fewer terms errs too little to matter beside the rounding of its inputs."""
KERNEL_UNITS = 6
"""A float32 or float64 kernel rounds several times, and approximates exp. One for half precision rounds only once."""
REACH_AT_JUMPS = 3.0
"""Only a rare error crosses a jump, such as that in a ReLU's gradient. So a sample's error is multiplied there."""
LINEAR_SCORES = 0.25
"""A softmax's error grows faster than that of its scores once that is above this, so the rest is multiplied too."""
TINY_RESULT = 0.25
"""A result below this share of its operands is tiny. Another formula errs there by their scale, and not by its own."""
POLE = 4
"""A result above so many times the product of its operands is at a pole, and tells nothing of a formula's terms."""
KINK_MOVE = 2
"""Written out, a hard gate rounds before it clamps. That moves its kink by up to so many representable numbers."""
NEAR_TIE = 2.5
"""Two scores are a near-tie when their gap is at most this many times their largest observed errors."""

# Errors that lean. Set by `benchmarks.layers`, and by the rewrites of `benchmarks.verdicts`.

FEWEST_SLOPES, SLOPE_SIGMAS = 6, 4.5
"""A slope needs so many rows and channels. It must exceed so many standard errors, and more if they are few."""
SLOPE_UNITS, UNITS_PER_CONSTANT, LEAST_SLOPE = 1.25, 0.75, 1e-3
"""A constant that is rounded to the dtype gives a sound slope of up to one unit, and each further one adds to that."""
SHARED_SLOPE = 0.6
"""In a run of the reference, a slope beyond this share of what chance allows comes from an error that rows share."""
SHRINKAGE = 1.5
"""An error that is independent of the result, and not of the truth, gives a slope of minus its own relative square."""
FEWEST_TRUNCATED, TRUNCATED_SHARE = 48, 0.98
"""A rounded constant, or stochastic rounding, cuts off at most nine in ten elements."""

# The detection floor. Set by the last row of `benchmarks.verdicts`, which plants an error of twice the floor.

UNSAMPLED_HALF, UNSAMPLED_FULL = 2.0, 10.0
"""How much rounding samples typically widen a budget, in half and in full precision."""
PRESUMED_FULL = 4.0
"""In full precision they widen it by more than this, so a large example gets that much without taking any."""
SPAN_SAMPLE_OVER_OWN = 2.8
"""Within one span, such as attention, samples err up to this many times as much as the reference itself."""
STEADY_ELEMENTS, UNSTEADY_FLOOR = 256, 1.5
"""The error of a tensor with fewer elements varies by chance, so more samples may widen its budget by this factor."""
ZERO_IN_THEORY = 100.0
"""A tensor whose budget is this many times its size is zero in theory, as the gradient of a key's bias is."""
RESOLVED = 10.0
"""It is not, however wide its budget, if it is this many times the reference's own error."""
SHARP_FLOOR = 0.1
"""A floor above this is weak. A span's floor below it stands even for a tensor that looked zero in theory."""
HALF_PRECISION_FLOOR = 0.2
"""Above this floor a pass in half precision is inconclusive, unless float32 shows more or the user allows it."""
ROUNDED_CONSTANTS = 4
"""In float32, a port may still differ by so many units of half precision, if it keeps its constants in that."""

# Pairing by value, and layers. Set by `benchmarks.layers` and `benchmarks.verdicts`.

NEAR = 0.3
"""Two values under different names can be the same tensor only within this relative distance."""
SAME = 0.05
"""Two values this close are the same tensor, whereas neighbours in a residual stream are merely near."""
PADDING_UNMOVED = 0.1
"""Other padding may change the real tokens by sums in another order, but by less than this share of its own change."""
LOW_FLOOR = 0.005
"""Judging layers is worth its cost if the floor without them is above this."""
FEW_MODULES, LOW_FLOOR_UNITS = 8, 6
"""A model of so few modules cannot hide much behind a floor of so many rounding units. A residual stream can."""
WORSE, MUCH_WORSE = 1.25, 3.0
"""An error that grows by these factors has not done so by chance, in a large tensor and in any."""
FOLDED_GRADIENT = 10.0
"""Folding that moves a weight by some share can account for this many times that share in its gradient."""

# Quantized weights. Set by `tests/test_quantized.py`, on the formats of torchao and onnxruntime.

OVER_PLAIN_ROUNDING, OVER_PLAIN_ROUNDING_IN_A_ROW = 1.6, 3.0
"""GPTQ and clipping move single weights further than plain rounding does, to keep the outputs closer."""
OVER_SQUARED_LOSS = 2.5
"""A scale that is fitted to the values changes a matrix's size by about the square of what the format loses."""
GROUP_SIGMAS = 7.0
"""A large matrix has millions of groups, none of which may look scaled by chance."""
FP8_BLOCK_SIGMAS = 4.5
"""The same for a block of FP8. Its scatter is taken at the widest step, which makes this about six true sigmas."""
OVER_USUAL_ROW = 4.0
"""A converted embedding's row is wrong if it errs this many times as much as its rows usually do."""
WELL_KEPT = 0.2
"""A column that plain rounding keeps to within this share cannot have been rounded to zeros."""

# Quantized activations in a graph. Set by `tests/test_onnx_calibration.py`.

MOST_CLIPPED = 0.2
"""A calibrator cuts off outliers on purpose. A value that loses more than this share lies outside its calibration."""
OFTEN_CLIPPED, FEW_CLIPPED = 0.02, 8
"""So does one that loses the first share, if that share of its elements is cut too, and more than so many of them."""
PEAK_OVER_NOISE = 8.0
"""Clipping hits single elements. The budget for the worst element covers one that errs by so many times the noise."""
LEAST_RANGE_USED, COARSE_STEP = 1 / 16, 0.1
"""A value is lost in its calibrated range if it uses less of it than the first share, and errs by the second."""
RANGE_IN_SIGMAS = 8.0
"""The lowest and the highest of a few batches lie about so many standard deviations apart."""
MOST_STEP_ERROR = 0.9
"""A value that is smaller than its step is rounded to zeros, so it cannot err by more than its own size."""
SAME_PRODUCT = 1e-5
"""A fused kernel has quantized its input as the standard says if its product is this close to that of the standard."""

# GGUF files. Set by `benchmarks.gguf`, on the types that it lists.

GGUF_LOSS = 0.85
"""A type with b bits for each weight errs by about this share of 2**-b times the largest of 32 neighbours."""
OVER_GGUF_LOSS, OVER_GGUF_LOSS_IN_A_BLOCK = 2.0, 4.0
"""Some types spend more bits on scales, and a file has millions of blocks."""
NEGLECTED_PEAKS = 0.35
"""With an importance matrix, a block may give up its largest values, and so err by this share of its peak."""
FLOAT16_ERROR, Q8_0_ERROR = 2.1e-4, 6e-3
"""The relative RMS errors of rounding to these, from which the noise of ggml's cache and kernels follows."""
LEAST_GGUF_FACTOR = 2e-3
"""Scales are rounded to float16, and may all round the same way."""

# Training. Set by the training entries of `benchmarks.verdicts`.

SMALL_WEIGHT = 4.0
"""Weights up to this many times the size of a typical update count in full. Larger ones round more coarsely."""
FITTING_LOSS = 0.1
"""The sum of the ranks' losses is taken for the loss only if it comes this close."""
ONE_SIDED = 25.0
"""Minus the log of the chance that stochastic rounding looks like truncation. That is one in 10**10 tensors."""
SCHEDULE_ROUNDING, MOST_SCHEDULE_ROUNDINGS = 4 * 2.0**-23, 2000
"""A schedule in float32 may lose this share of its highest rate in each step. The errors partly cancel, so a long one
stays within those of so many steps."""
PLAIN_TO_SEE = 10
"""An update shows for certain an error that is so many times its budget."""
FAINT_AVERAGE = 0.01
"""The change of an average shows too little if so large a share of it could go unnoticed."""

# The search for triggers. Set by `benchmarks.verdicts`, `benchmarks.public_faults` and the shipped suites.

LARGE_INSIDE, LARGE_INSIDE_FLOAT16 = 128.0, 32.0
"""Weights are scaled until a module's largest value is this. An exponential overflows there, but no product."""
HEADROOM = 4.0
"""Scaled values stay this far below overflow, since another order of operations may pass through larger ones."""
RARE_SIDE, FAIR_SHARE = 0.01, 0.1
"""A side of a branch that fewer values take is aimed at, until the second share takes it."""
SATURATED_TANH = 2.0
"""Beyond this, a soft cap halves its input, so that leaving it out shows."""
OVERFLOW_GUARD = 6e4
"""A bound this large keeps a value within the range of a dtype, and no input is meant to reach it."""
POISON, POISON_FLOAT16 = 1000.0, 100.0
"""The size of the values in rows that must be ignored, where the reference does not ignore NaN."""
AMPLIFYING = 3.0
"""An input keeps its precision if the model makes this many times as much of its rounding. Most make about as much."""

# Log-probabilities. Set by `benchmarks.logprobs`.

LEAST_SCATTER = 0.5
"""The logits of a token are taken to scatter by at least this share of the usual variance."""
OTHER_ORDER = 8.0
"""In float32, a kernel that adds up one by one errs this many times as much as torch's, which add up in blocks."""
ANGLE_UNITS = 4.0
"""A rotary angle errs by so many units of float32 for each position, which moves the logits by about as much."""
ROUTER_REACH = 6.0
"""Rounding can swap two experts whose scores differ by this many times the usual error of a score."""
TIPPING = 0.12
"""About this share of those near-ties really tips, and so this share of their effect counts as noise."""
OVER_IN_ALL, OVER_IN_A_PART = 1.25, 1.75
"""Sound samplers err by 0.6 to 0.9 of the estimated noise. The tokens of one rollout or position share some errors."""
RARITY = 14.0
"""Minus the log of the chance that independent errors of that size exceed their budget."""
CLIPPED, ONE_TOKEN = 8.0, 12.0
"""In a sum, an error counts for at most so many times its noise. A single one fails at the second factor."""
TOKEN_SLOPE_SIGMAS, SHARED_BY_ALL, SHARED_IN_A_ROLLOUT = 5.0, 0.1, 0.6
"""A slope must exceed so many standard errors, and this share of one token's, for the errors that tokens share."""
