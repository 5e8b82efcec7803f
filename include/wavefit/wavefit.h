/* wavefit's C interface. docs/c-api.md has the rules that every call follows.
 *
 * A call returns WAVEFIT_OK, or another status after writing nothing to its operands.
 * Structs that begin with `struct_size` may grow: zero them, then set it to their sizeof.
 */
#ifndef WAVEFIT_WAVEFIT_H_
#define WAVEFIT_WAVEFIT_H_

/* NOLINTBEGIN(modernize-*, performance-enum-size): this header is C. */
#include <stddef.h>
#include <stdint.h>

/* Of this header. wavefit_version() gives that of the library that is loaded. */
#define WAVEFIT_VERSION_MAJOR 0
#define WAVEFIT_VERSION_MINOR 1
#define WAVEFIT_VERSION_PATCH 0

#define WAVEFIT_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Status ---- */

typedef enum wavefit_status {
  WAVEFIT_OK = 0,
  WAVEFIT_INVALID_VALUE = 1,   /* a shape, stride, size, pointer or device breaks a rule */
  WAVEFIT_INVALID_TYPE = 2,    /* an operand has a type that the operation does not take */
  WAVEFIT_SHORT_WORKSPACE = 3, /* the workspace is smaller than its query says */
  WAVEFIT_UNAVAILABLE = 4,     /* the back end, driver or device is missing */
  WAVEFIT_DEVICE_ERROR = 5,    /* the driver refused a launch, or a simulated kernel faulted */
  WAVEFIT_INTERNAL_ERROR = 6
} wavefit_status;

/* Such as "1.2.3". */
WAVEFIT_API const char* wavefit_version(void);

/* Such as "invalid value". */
WAVEFIT_API const char* wavefit_status_name(wavefit_status status);

/* Why this thread's latest failed call failed. Valid until its next failure. */
WAVEFIT_API const char* wavefit_last_error(void);

/* ---- Devices ---- */

/* The values are DLPack's. */
typedef enum wavefit_device_type {
  WAVEFIT_CPU = 1,
  WAVEFIT_CUDA = 2,
  WAVEFIT_HIP = 10
} wavefit_device_type;

typedef struct wavefit_device {
  int32_t type; /* a wavefit_device_type */
  int32_t index;
} wavefit_device;

/* Its strings last as long as the process. */
typedef struct wavefit_device_info {
  size_t struct_size;
  const char* name;
  const char* arch; /* what plans are made for, such as "sm_90" */
  int64_t compute_units;
  int64_t shared_bytes; /* the most that one workgroup may have */
} wavefit_device_info;

/* Fails with WAVEFIT_UNAVAILABLE, and a message that says why, if there is no such device. */
WAVEFIT_API wavefit_status wavefit_device_count(wavefit_device_type type, int32_t* count);

WAVEFIT_API wavefit_status wavefit_describe_device(wavefit_device device,
                                                   wavefit_device_info* info);

/* Loads every kernel for `device` now. Otherwise each is loaded on its first use. */
WAVEFIT_API wavefit_status wavefit_init(wavefit_device device);

/* ---- Tensors ---- */

#define WAVEFIT_MAX_RANK 8

typedef enum wavefit_dtype {
  WAVEFIT_BF16 = 1,
  WAVEFIT_FP16 = 2,
  WAVEFIT_FP32 = 3,
  WAVEFIT_E4M3FN = 4,
  WAVEFIT_E5M2 = 5,
  WAVEFIT_E4M3FNUZ = 6,
  WAVEFIT_E5M2FNUZ = 7,
  WAVEFIT_INT8 = 8,
  /* Any other type of that width, for operations that only move elements. */
  WAVEFIT_BITS8 = 9,
  WAVEFIT_BITS16 = 10,
  WAVEFIT_BITS32 = 11,
  WAVEFIT_BITS64 = 12,
  WAVEFIT_INT32 = 13, /* for offsets and indices */
  WAVEFIT_INT64 = 14
} wavefit_dtype;

typedef struct wavefit_tensor {
  void* data;    /* aligned to its element */
  int32_t dtype; /* a wavefit_dtype */
  int32_t rank;
  wavefit_device device;
  int64_t sizes[WAVEFIT_MAX_RANK];
  int64_t strides[WAVEFIT_MAX_RANK]; /* in elements */
} wavefit_tensor;

typedef struct wavefit_buffer {
  void* data;
  size_t bytes;
} wavefit_buffer;

/* ---- 4-bit weights, in bitsandbytes' stored format (docs/formats.md) ---- */

typedef enum wavefit_code_4bit {
  /* In bitsandbytes' layout. */
  WAVEFIT_NF4 = 1,
  WAVEFIT_FP4 = 2,
  /* In the packed layout, which only wavefit_pack and wavefit_cut_shard write. */
  WAVEFIT_PACKED_INT4 = 3,  /* (code - zero) * scale */
  WAVEFIT_PACKED_INT8 = 4,  /* the same with 8 bits. Whatever takes a 4-bit weight takes it too */
  WAVEFIT_PACKED_MXFP4 = 5, /* e2m1(code) * 2^(scale - 127), in groups of 32 */
  WAVEFIT_PACKED_NVFP4 = 6  /* e2m1(code) * scale * global scale, in groups of 16 */
} wavefit_code_4bit;

/* The comments give each buffer's least size, for `count` elements in `blocks` blocks.
 *
 * A packed weight is [N, K] or [G, N, K], and lies wholly in `packed`, on 16 bytes. Its layout may
 * change with any release, so store what wavefit_unpack gives. Its `block_size` is its group size
 * along K: for integers a multiple of 32, or at least K. The last group may be short. */
typedef struct wavefit_weight_4bit {
  size_t struct_size;
  int32_t code;       /* a wavefit_code_4bit */
  int32_t block_size; /* a power of two from 32 to 4096 */
  int32_t nested;     /* nonzero if the scales are themselves quantised */
  int32_t rank;
  wavefit_device device;
  int64_t sizes[WAVEFIT_MAX_RANK];
  wavefit_buffer packed;        /* ceil(count / 2) bytes */
  wavefit_buffer absmax;        /* `blocks` floats, or as many bytes if nested */
  wavefit_buffer nested_absmax; /* ceil(blocks / 256) floats; this and the rest only if nested */
  wavefit_buffer nested_code;   /* 256 floats */
  wavefit_buffer nested_offset; /* 1 float, on the device like the others */
  /* Only for a packed weight. */
  int32_t scale_dtype; /* of integers: bf16, fp16 or fp32 */
  int32_t has_zeros;   /* of integers. Without them each zero point is 8, or 128 */
  int32_t has_order;   /* act-order */
  int32_t reserved;
} wavefit_weight_4bit;

/* To keep a weight in one allocation: fill in all but its buffers, ask for the size, allocate that
 * much on 16 bytes, and bind it. */
WAVEFIT_API wavefit_status wavefit_weight_4bit_bytes(const wavefit_weight_4bit* weight,
                                                     size_t* bytes);
WAVEFIT_API wavefit_status wavefit_weight_4bit_bind(wavefit_weight_4bit* weight,
                                                    wavefit_buffer memory);

/* ---- The weights of scaled GEMMs (docs/formats.md) ---- */

typedef enum wavefit_weight_layout {
  WAVEFIT_PLAIN = 0,         /* a tensor with any strides */
  WAVEFIT_PRESHUFFLED_V1 = 1 /* cells of 16 rows by 16 bytes */
} wavefit_weight_layout;

/* [N, K] or [G, N, K], of an FP8 type, int8, bf16 or fp16. */
typedef struct wavefit_scaled_weight {
  size_t struct_size;
  wavefit_tensor tensor; /* if preshuffled: the logical sizes, no strides, and data on 16 bytes */
  size_t bytes;          /* if preshuffled: the size of its data */
  int32_t layout;        /* a wavefit_weight_layout */
  int32_t reserved;
} wavefit_scaled_weight;

/* The size of `w` once it is preshuffled. Only its sizes and type are read. */
WAVEFIT_API wavefit_status wavefit_preshuffled_bytes(const wavefit_tensor* w, size_t* bytes);

/* The e4m3 type that `arch` multiplies. A null `arch` means that of the first GPU, or else the CPU.
 */
WAVEFIT_API wavefit_status wavefit_fp8_dtype(const char* arch, int32_t* dtype);

/* ---- Operations ----
 *
 * Null options mean all zeros, and a null stream is the default stream.
 *
 * A _workspace function takes its operation's arguments, and gives the bytes that this call needs.
 * It also takes operands whose data is null, as if they started on 16 bytes. If a tensor's is, the
 * answer is enough for every M up to the given one. For a list it holds only for the given sizes.
 */

typedef struct wavefit_quantize_4bit_options {
  size_t struct_size;
  void* stream;
  wavefit_buffer workspace;
} wavefit_quantize_4bit_options;

WAVEFIT_API wavefit_status
wavefit_quantize_4bit_workspace(const wavefit_tensor* w, const wavefit_weight_4bit* weight,
                                const wavefit_quantize_4bit_options* options, size_t* bytes);

/* Fills the buffers of `weight` from the contiguous tensor `w`, which has the same sizes. */
WAVEFIT_API wavefit_status wavefit_quantize_4bit(const wavefit_tensor* w,
                                                 const wavefit_weight_4bit* weight,
                                                 const wavefit_quantize_4bit_options* options);

typedef struct wavefit_dequantize_4bit_options {
  size_t struct_size;
  void* stream;
} wavefit_dequantize_4bit_options;

/* Fills the contiguous tensor `out`, which has the weight's sizes. */
WAVEFIT_API wavefit_status wavefit_dequantize_4bit(const wavefit_weight_4bit* weight,
                                                   const wavefit_tensor* out,
                                                   const wavefit_dequantize_4bit_options* options);

/* A packed weight's parts, as checkpoints hold them. They may have any strides, and have the
 * weight's leading axis if it has three. Those that its format lacks are null. */
typedef struct wavefit_plain_weight {
  size_t struct_size;
  const wavefit_tensor* codes;         /* BITS8 [N, K], or [N, ceil(K / 2)] with `nibbles` */
  const wavefit_tensor* scales;        /* [N, groups]; BITS8 for MXFP4, and E4M3FN for NVFP4 */
  const wavefit_tensor* zeros;         /* BITS8 [N, groups] */
  const wavefit_tensor* global_scales; /* FP32 [N], for NVFP4 */
  const wavefit_tensor* order; /* INT32 [K], a permutation: column order[i] is in the group of i */
  int32_t nibbles;             /* nonzero if a byte holds two codes, the even column's low */
  int32_t reserved;
} wavefit_plain_weight;

typedef struct wavefit_pack_options {
  size_t struct_size;
  void* stream;
} wavefit_pack_options;

/* Fills a packed weight. Only the low four bits of a 4-bit code or zero point count. If a scale is
 * not finite, or one of NVFP4 is negative, all of that matrix's products may be NaN. */
WAVEFIT_API wavefit_status wavefit_pack(const wavefit_plain_weight* plain,
                                        const wavefit_weight_4bit* weight,
                                        const wavefit_pack_options* options);

/* Fills those tensors of `plain` that are not null, with the bits that were packed. */
WAVEFIT_API wavefit_status wavefit_unpack(const wavefit_weight_4bit* weight,
                                          const wavefit_plain_weight* plain,
                                          const wavefit_pack_options* options);

/* Fills `shard`, which has the format of the packed `weight`, with the part that starts at `first`:
 * an index for each axis. Along K it starts on a group or lies within one, and with act-order it is
 * all of K. */
WAVEFIT_API wavefit_status wavefit_cut_shard(const wavefit_weight_4bit* weight,
                                             const int64_t* first, const wavefit_weight_4bit* shard,
                                             const wavefit_pack_options* options);

typedef struct wavefit_gemm_4bit_options {
  size_t struct_size;
  void* stream;
  wavefit_buffer workspace;
  int32_t untransposed;    /* nonzero for a x W, with a weight of [K, N] */
  int32_t batch_invariant; /* nonzero to make a row's bits independent of M */
  int32_t extra_workgroup; /* 1 or -1 forces the resonant-grid rule on or off (docs/hardware.md) */
  int32_t accumulate;      /* nonzero to add to what `out` holds, such as a residual */
} wavefit_gemm_4bit_options;

WAVEFIT_API wavefit_status wavefit_gemm_4bit_workspace(
    const wavefit_tensor* a, const wavefit_weight_4bit* weight, const wavefit_tensor* bias,
    const wavefit_tensor* out, const wavefit_gemm_4bit_options* options, size_t* bytes);

/* out[..., N] = a[..., K] x W^T + bias[N], with a weight of [N, K]. `out` has the type of `a`.
 * `bias` may be null, or of any type. */
WAVEFIT_API wavefit_status wavefit_gemm_4bit(const wavefit_tensor* a,
                                             const wavefit_weight_4bit* weight,
                                             const wavefit_tensor* bias, const wavefit_tensor* out,
                                             const wavefit_gemm_4bit_options* options);

typedef struct wavefit_gemm_options {
  size_t struct_size;
  void* stream;
  wavefit_buffer workspace;
  int32_t accumulate;      /* nonzero to add to what `out` holds */
  int32_t batch_invariant; /* nonzero to make a row's bits independent of M */
  int32_t always_check;    /* nonzero to keep bounds checks that the shape does not need */
  int32_t reserved;
} wavefit_gemm_options;

WAVEFIT_API wavefit_status wavefit_gemm_workspace(const wavefit_tensor* a, const wavefit_tensor* b,
                                                  const wavefit_tensor* bias,
                                                  const wavefit_tensor* out,
                                                  const wavefit_gemm_options* options,
                                                  size_t* bytes);

/* out[..., M, N] = a[..., M, K] x b[..., K, N] + bias, with any strides. Leading axes broadcast,
 * and so does `bias`, which may be null. `a` and `b` are both bf16 or both fp16, and `out` and
 * `bias` may be of any floating-point type. */
WAVEFIT_API wavefit_status wavefit_gemm(const wavefit_tensor* a, const wavefit_tensor* b,
                                        const wavefit_tensor* bias, const wavefit_tensor* out,
                                        const wavefit_gemm_options* options);

WAVEFIT_API wavefit_status wavefit_gemm_list_workspace(
    size_t count, const wavefit_tensor* a, const wavefit_tensor* b, const wavefit_tensor* bias,
    const wavefit_tensor* out, const wavefit_gemm_options* options, size_t* bytes);

/* out[i] = a[i] x b[i] + bias[i] for up to 4096 matrices, each of its own M, N and K, on one device
 * and with operands of one type. The four are arrays of `count` in host memory, which is not needed
 * after the call returns. `bias` may be null, and an entry of it that is all zeros means none. */
WAVEFIT_API wavefit_status wavefit_gemm_list(size_t count, const wavefit_tensor* a,
                                             const wavefit_tensor* b, const wavefit_tensor* bias,
                                             const wavefit_tensor* out,
                                             const wavefit_gemm_options* options);

typedef struct wavefit_grouped_gemm_options {
  size_t struct_size;
  void* stream;
  wavefit_buffer workspace;
  int32_t accumulate; /* these three as in wavefit_gemm_options */
  int32_t batch_invariant;
  int32_t always_check;
  int32_t untransposed; /* nonzero for a x W, with 4-bit experts of [G, K, N] */
} wavefit_grouped_gemm_options;

WAVEFIT_API wavefit_status wavefit_grouped_gemm_workspace(
    const wavefit_tensor* a, const wavefit_tensor* b, const wavefit_tensor* offs,
    const wavefit_tensor* bias, const wavefit_tensor* out,
    const wavefit_grouped_gemm_options* options, size_t* bytes);

/* A GEMM for each of G groups. `offs` is a contiguous WAVEFIT_INT32 [G] on the operands' device,
 * and holds where each group ends along the ragged axis (docs/matmul.md).
 *
 *   a          b          out        ragged axis
 *   [M, K]     [G, K, N]  [M, N]     M
 *   [M, K]     [K, N]     [G, M, N]  K
 *   [G, M, K]  [K, N]     [M, N]     N
 *   [G, M, K]  [G, K, N]  [G, M, N]  none, and `offs` is null
 *
 * `bias` is null, [N] or [G, N]; with a ragged N the last is [G, M] instead. */
WAVEFIT_API wavefit_status wavefit_grouped_gemm(const wavefit_tensor* a, const wavefit_tensor* b,
                                                const wavefit_tensor* offs,
                                                const wavefit_tensor* bias,
                                                const wavefit_tensor* out,
                                                const wavefit_grouped_gemm_options* options);

WAVEFIT_API wavefit_status wavefit_grouped_gemm_4bit_workspace(
    const wavefit_tensor* a, const wavefit_weight_4bit* weight, const wavefit_tensor* offs,
    const wavefit_tensor* bias, const wavefit_tensor* out,
    const wavefit_grouped_gemm_options* options, size_t* bytes);

/* The same, where b[g] is the transpose of W[g] and the weight is [G, N, K]. `a` may be fp32. */
WAVEFIT_API wavefit_status wavefit_grouped_gemm_4bit(const wavefit_tensor* a,
                                                     const wavefit_weight_4bit* weight,
                                                     const wavefit_tensor* offs,
                                                     const wavefit_tensor* bias,
                                                     const wavefit_tensor* out,
                                                     const wavefit_grouped_gemm_options* options);

typedef struct wavefit_convert_options {
  size_t struct_size;
  void* stream;
} wavefit_convert_options;

/* Fills the preshuffled `weight` from `w`, which has its sizes and type, and any strides. */
WAVEFIT_API wavefit_status wavefit_preshuffle(const wavefit_tensor* w,
                                              const wavefit_scaled_weight* weight,
                                              const wavefit_convert_options* options);

/* The inverse, into a contiguous `out`. */
WAVEFIT_API wavefit_status wavefit_unshuffle(const wavefit_scaled_weight* weight,
                                             const wavefit_tensor* out,
                                             const wavefit_convert_options* options);

/* Turns e4m3fn elements and their fp32 scales into e4m3fnuz ones with exactly the same products.
 * All four are contiguous, and each output may be its input. For a preshuffled weight, pass its
 * bytes as a vector. */
WAVEFIT_API wavefit_status wavefit_to_fnuz(const wavefit_tensor* w, const wavefit_tensor* scales,
                                           const wavefit_tensor* out,
                                           const wavefit_tensor* out_scales,
                                           const wavefit_convert_options* options);

typedef struct wavefit_scaled_gemm_options {
  size_t struct_size;
  void* stream;
  wavefit_buffer workspace;
  int32_t accumulate; /* these three as in wavefit_gemm_options */
  int32_t batch_invariant;
  int32_t always_check;
  int32_t fast_accum; /* nonzero to let FP8 accumulators stay in the matrix units' own precision */
} wavefit_scaled_gemm_options;

WAVEFIT_API wavefit_status wavefit_scaled_gemm_workspace(
    const wavefit_tensor* a, const wavefit_scaled_weight* weight, const wavefit_tensor* scale_a,
    const wavefit_tensor* scale_b, const wavefit_tensor* bias, const wavefit_tensor* out,
    const wavefit_scaled_gemm_options* options, size_t* bytes);

/* out[..., N] = (a[..., K] * scale_a) x (W * scale_b)^T + bias[N], with a weight of [N, K]. The
 * scales are fp32 with any strides, and null for 16-bit operands. `bias` may be null.
 *
 *   scale_a               scale_b
 *   one element           one element
 *   [..., 1]              [N, 1]
 *   [..., ceil(K / 128)]  [ceil(N / 128), ceil(K / 128)] */
WAVEFIT_API wavefit_status wavefit_scaled_gemm(
    const wavefit_tensor* a, const wavefit_scaled_weight* weight, const wavefit_tensor* scale_a,
    const wavefit_tensor* scale_b, const wavefit_tensor* bias, const wavefit_tensor* out,
    const wavefit_scaled_gemm_options* options);

WAVEFIT_API wavefit_status wavefit_grouped_scaled_gemm_workspace(
    const wavefit_tensor* a, const wavefit_scaled_weight* weight, const wavefit_tensor* scale_a,
    const wavefit_tensor* scale_b, const wavefit_tensor* offs, const wavefit_tensor* bias,
    const wavefit_tensor* out, const wavefit_scaled_gemm_options* options, size_t* bytes);

/* wavefit_grouped_gemm, where b[g] is the transpose of W[g] and the weight is [G, N, K]. The scales
 * are as above, with a leading axis of G wherever their operand has one. */
WAVEFIT_API wavefit_status wavefit_grouped_scaled_gemm(
    const wavefit_tensor* a, const wavefit_scaled_weight* weight, const wavefit_tensor* scale_a,
    const wavefit_tensor* scale_b, const wavefit_tensor* offs, const wavefit_tensor* bias,
    const wavefit_tensor* out, const wavefit_scaled_gemm_options* options);

WAVEFIT_API wavefit_status wavefit_gemm_8bit_workspace(
    const wavefit_tensor* a, const wavefit_scaled_weight* weight, const wavefit_tensor* scale_a,
    const wavefit_tensor* scale_b, const wavefit_tensor* bias, const wavefit_tensor* out,
    const wavefit_scaled_gemm_options* options, size_t* bytes);

/* Quantises the contiguous `a`, of 16 or 32 bits, into the workspace, and then does
 * wavefit_scaled_gemm with an FP8 or int8 weight. `a` becomes int8, or the e4m3 of the weight's
 * family. Each 1x128 block of it gets a scale if `scale_b` changes along K, and else each row.
 *
 * `scale_a` is null, or a static scale to use instead: contiguous fp32, with one element or one for
 * each row. Large values then saturate, and a row that holds an infinity or a NaN gives NaN. */
WAVEFIT_API wavefit_status wavefit_gemm_8bit(const wavefit_tensor* a,
                                             const wavefit_scaled_weight* weight,
                                             const wavefit_tensor* scale_a,
                                             const wavefit_tensor* scale_b,
                                             const wavefit_tensor* bias, const wavefit_tensor* out,
                                             const wavefit_scaled_gemm_options* options);

WAVEFIT_API wavefit_status wavefit_grouped_gemm_8bit_workspace(
    const wavefit_tensor* a, const wavefit_scaled_weight* weight, const wavefit_tensor* scale_a,
    const wavefit_tensor* scale_b, const wavefit_tensor* offs, const wavefit_tensor* bias,
    const wavefit_tensor* out, const wavefit_scaled_gemm_options* options, size_t* bytes);

/* The same before wavefit_grouped_scaled_gemm. */
WAVEFIT_API wavefit_status wavefit_grouped_gemm_8bit(
    const wavefit_tensor* a, const wavefit_scaled_weight* weight, const wavefit_tensor* scale_a,
    const wavefit_tensor* scale_b, const wavefit_tensor* offs, const wavefit_tensor* bias,
    const wavefit_tensor* out, const wavefit_scaled_gemm_options* options);

typedef struct wavefit_transpose_options {
  size_t struct_size;
  void* stream;
  int32_t bits;             /* 4 if the last axis of an 8-bit tensor holds two elements a byte */
  int32_t low_nibble_first; /* zero for the order of 4-bit weights, with the high nibble first */
} wavefit_transpose_options;

/* Axis i of the contiguous `out` is axis perm[i] of `x`. A null `perm` swaps the last two. */
WAVEFIT_API wavefit_status wavefit_transpose(const wavefit_tensor* x, const int32_t* perm,
                                             const wavefit_tensor* out,
                                             const wavefit_transpose_options* options);

typedef struct wavefit_cast_transpose_options {
  size_t struct_size;
  void* stream;
} wavefit_cast_transpose_options;

/* y = saturate(x * scale) in the FP8 type of `y`, y_t is that with its last two axes swapped, and
 * amax is the largest magnitude of x. All are contiguous. `scale` and `amax` are one float each,
 * and `scale` may be on the CPU wherever the rest are. */
WAVEFIT_API wavefit_status wavefit_cast_transpose(const wavefit_tensor* x,
                                                  const wavefit_tensor* scale,
                                                  const wavefit_tensor* y,
                                                  const wavefit_tensor* y_t,
                                                  const wavefit_tensor* amax,
                                                  const wavefit_cast_transpose_options* options);

/* The comments give the scales' sizes, for a tensor of [..., M, K]. */
typedef enum wavefit_scaling {
  WAVEFIT_PER_TENSOR = 1, /* one element */
  WAVEFIT_PER_ROW = 2,    /* [..., M, 1] */
  WAVEFIT_PER_1X128 = 3,  /* [..., M, ceil(K / 128)] */
  WAVEFIT_PER_128X128 = 4 /* [..., ceil(M / 128), ceil(K / 128)] */
} wavefit_scaling;

typedef struct wavefit_quantize_8bit_options {
  size_t struct_size;
  void* stream;
  wavefit_buffer workspace;
} wavefit_quantize_8bit_options;

WAVEFIT_API wavefit_status wavefit_quantize_8bit_workspace(
    const wavefit_tensor* a, int32_t scaling, const wavefit_tensor* out,
    const wavefit_tensor* scales, const wavefit_quantize_8bit_options* options, size_t* bytes);

/* Makes a ~ out * scales, with `out` of an FP8 type or int8 and fp32 scales. All are contiguous. */
WAVEFIT_API wavefit_status wavefit_quantize_8bit(const wavefit_tensor* a, int32_t scaling,
                                                 const wavefit_tensor* out,
                                                 const wavefit_tensor* scales,
                                                 const wavefit_quantize_8bit_options* options);

/* ---- The other operations of a decoder layer (docs/decoding.md) ---- */

typedef enum wavefit_activation {
  WAVEFIT_NO_ACTIVATION = 0,
  WAVEFIT_SWIGLU = 1, /* silu(gate) * up */
  /* The rest are only for wavefit_moe. */
  WAVEFIT_GEGLU = 2,          /* gelu(gate) * up */
  WAVEFIT_GEGLU_TANH = 3,     /* the same with GELU's tanh form */
  WAVEFIT_CLAMPED_SWIGLU = 4, /* g * sigmoid(alpha * g) * (u + 1), with g <= limit, |u| <= limit */
  WAVEFIT_RELU2 = 5           /* max(up, 0)^2, with no gate */
} wavefit_activation;

#define WAVEFIT_MAX_MERGED 3

typedef struct wavefit_merged_gemm_options {
  size_t struct_size;
  void* stream;
  wavefit_buffer workspace;
  int32_t activation; /* a wavefit_activation */
  int32_t reserved;
} wavefit_merged_gemm_options;

WAVEFIT_API wavefit_status wavefit_merged_gemm_4bit_workspace(
    const wavefit_tensor* a, size_t count, const wavefit_weight_4bit* const* weights,
    const wavefit_tensor* const* biases, const wavefit_tensor* out,
    const wavefit_merged_gemm_options* options, size_t* bytes);

/* Multiplies a[..., K] by up to three weights of [N_i, K], such as Q, K and V, and puts the results
 * side by side in out[..., sum of N_i]. With WAVEFIT_SWIGLU the weights are gate and up, of one
 * shape, and `out` is [..., N]. `biases` may be null, and so may each of its entries. */
WAVEFIT_API wavefit_status wavefit_merged_gemm_4bit(const wavefit_tensor* a, size_t count,
                                                    const wavefit_weight_4bit* const* weights,
                                                    const wavefit_tensor* const* biases,
                                                    const wavefit_tensor* out,
                                                    const wavefit_merged_gemm_options* options);

typedef struct wavefit_row_options {
  size_t struct_size;
  void* stream;
  wavefit_buffer prefetch; /* weights that the next call reads, to bring into L2; or empty */
} wavefit_row_options;

/* out[..., N] = x / sqrt(mean(x * x) + eps) * weight[N], all of one type. If `scales` is not null,
 * that result is quantised as WAVEFIT_PER_ROW does, and `out` is of an FP8 type or int8. */
WAVEFIT_API wavefit_status wavefit_rms_norm(const wavefit_tensor* x, const wavefit_tensor* weight,
                                            float eps, const wavefit_tensor* out,
                                            const wavefit_tensor* scales,
                                            const wavefit_row_options* options);

/* out = silu(gate) * up, with `scales` as above. */
WAVEFIT_API wavefit_status wavefit_swiglu(const wavefit_tensor* gate, const wavefit_tensor* up,
                                          const wavefit_tensor* out, const wavefit_tensor* scales,
                                          const wavefit_row_options* options);

/* Each tensor may be null. B is the batch, and D the head size. */
typedef struct wavefit_attention_options {
  size_t struct_size;
  void* stream;
  wavefit_buffer workspace;
  wavefit_buffer prefetch;      /* as in wavefit_row_options */
  const wavefit_tensor* starts; /* WAVEFIT_INT32 [B]: the positions before these are padding */
  const wavefit_tensor* cos;    /* [B, D], like `sin`: element i turns with element i + D / 2 */
  const wavefit_tensor* sin;
  const wavefit_tensor* q_norm; /* [D], like `k_norm`: an RMSNorm's weight, before the rotation */
  const wavefit_tensor* k_norm;
  float eps;      /* of those norms */
  float scale;    /* of the scores; 0 means 1 / sqrt(D) */
  int32_t window; /* the most positions that a token sees, with its own; 0 means all */
  int32_t reserved;
} wavefit_attention_options;

WAVEFIT_API wavefit_status wavefit_decode_attention_workspace(
    const wavefit_tensor* q, const wavefit_tensor* k, const wavefit_tensor* v,
    const wavefit_tensor* k_cache, const wavefit_tensor* v_cache, const wavefit_tensor* positions,
    const wavefit_tensor* out, const wavefit_attention_options* options, size_t* bytes);

/* Attention for one new token of each sequence. It applies the norms and the rotary embedding to q
 * and k, writes k and v to the caches at `positions`, and attends to the caches up to there.
 *
 *   q, out            [B, heads, D], with D up to 256
 *   k, v              [B, KV heads, D]
 *   k_cache, v_cache  [B, KV heads, capacity, D], with a contiguous last axis
 *   positions         WAVEFIT_INT32 [B], on the operands' device
 *
 * The CPU refuses a position outside the cache. On a GPU that sequence's result is NaN, and its
 * cache is left as it was. */
WAVEFIT_API wavefit_status wavefit_decode_attention(
    const wavefit_tensor* q, const wavefit_tensor* k, const wavefit_tensor* v,
    const wavefit_tensor* k_cache, const wavefit_tensor* v_cache, const wavefit_tensor* positions,
    const wavefit_tensor* out, const wavefit_attention_options* options);

/* ---- Expert layers (docs/moe.md) ---- */

/* A weight of [E, N, K]. Exactly one of `quantized` and `values` is given. */
typedef struct wavefit_experts {
  size_t struct_size;
  const wavefit_weight_4bit* quantized;
  const wavefit_scaled_weight* values; /* of the type of x, or FP8 or int8 */
  const wavefit_tensor* scale;         /* of 8-bit values, as in wavefit_grouped_scaled_gemm */
  const wavefit_tensor* bias;          /* null, or [E, N] of any floating-point type */
  /* Null, or in `up` the gate's N / 2 rows. `values` then has only the other rows, and both are
   * plain tensors of one type, with no scale. */
  const wavefit_tensor* gate;
} wavefit_experts;

typedef struct wavefit_moe_options {
  size_t struct_size;
  void* stream;
  wavefit_buffer workspace;
  int32_t activation;      /* a wavefit_activation; 0 means SwiGLU */
  int32_t interleaved;     /* nonzero if the rows of `up` are gate and up in turn */
  float alpha;             /* of the clamped SwiGLU; 0 means 1.702 */
  float limit;             /* the same; 0 means 7 */
  int32_t batch_invariant; /* nonzero to make a token's bits independent of the other tokens */
  int32_t reserved;
} wavefit_moe_options;

WAVEFIT_API wavefit_status wavefit_moe_workspace(
    const wavefit_tensor* x, const wavefit_tensor* indices, const wavefit_tensor* weights,
    const wavefit_experts* up, const wavefit_experts* down, const wavefit_tensor* saved,
    const wavefit_tensor* out, const wavefit_moe_options* options, size_t* bytes);

/* out[t] = the sum over j of weights[t, j] * down[e](activation(up[e](x[t]))), with e = indices[t,
 * j]. An index outside [0, E) adds nothing.
 *
 *   x, out   [T, H], of one type
 *   indices  [T, top], int32 or int64
 *   weights  [T, top], of any floating-point type
 *   up       [E, 2I, H] with the gate's rows first, or [E, I, H] with no gate
 *   down     [E, H, I]
 *   saved    null, or [T * top, N of up] like x, which gets what the backward pass needs
 *
 * All of those tensors are contiguous. */
WAVEFIT_API wavefit_status wavefit_moe(const wavefit_tensor* x, const wavefit_tensor* indices,
                                       const wavefit_tensor* weights, const wavefit_experts* up,
                                       const wavefit_experts* down, const wavefit_tensor* saved,
                                       const wavefit_tensor* out,
                                       const wavefit_moe_options* options);

/* Each has the shape of what it is the gradient of, or is null if it is not wanted. */
typedef struct wavefit_moe_gradients {
  size_t struct_size;
  const wavefit_tensor* x;       /* contiguous, like x */
  const wavefit_tensor* weights; /* contiguous fp32, as are those of the biases */
  const wavefit_tensor* up;      /* with any strides, and of any floating-point type */
  const wavefit_tensor* up_bias;
  const wavefit_tensor* down;
  const wavefit_tensor* down_bias;
  const wavefit_tensor* gate; /* if it is given apart from up */
  /* Give these three and not `down` to find its gradient later, when `saved` and the workspace are
   * free: it is the grouped GEMM of down_outputs^T and down_inputs. Rows past the last offset are
   * not written. */
  const wavefit_tensor* down_outputs; /* contiguous [T * top, H], like x */
  const wavefit_tensor* down_inputs;  /* contiguous [T * top, I], like x */
  const wavefit_tensor* offsets;      /* contiguous int32 [E] */
} wavefit_moe_gradients;

WAVEFIT_API wavefit_status wavefit_moe_backward_workspace(
    const wavefit_tensor* x, const wavefit_tensor* indices, const wavefit_tensor* weights,
    const wavefit_experts* up, const wavefit_experts* down, const wavefit_tensor* saved,
    const wavefit_tensor* grad_out, const wavefit_moe_gradients* gradients,
    const wavefit_moe_options* options, size_t* bytes);

/* Takes the arguments of the wavefit_moe that wrote `saved`, on the same device. In place of 8-bit
 * or preshuffled experts it needs their plain values, in the type of x. */
WAVEFIT_API wavefit_status wavefit_moe_backward(
    const wavefit_tensor* x, const wavefit_tensor* indices, const wavefit_tensor* weights,
    const wavefit_experts* up, const wavefit_experts* down, const wavefit_tensor* saved,
    const wavefit_tensor* grad_out, const wavefit_moe_gradients* gradients,
    const wavefit_moe_options* options);

/* ---- A floor for benchmarks ---- */

/* Reads `memory`, less any ends that are not whole 16-byte pieces, and keeps nothing. Benchmarks
 * time it as the floor for a GEMM that has to read as much. */
WAVEFIT_API wavefit_status wavefit_read_memory(wavefit_device device, wavefit_buffer memory,
                                               void* stream);

/* ---- Plans, for any architecture and with no GPU ---- */

typedef enum wavefit_ragged_axis {
  WAVEFIT_RAGGED_NONE = 0,
  WAVEFIT_RAGGED_M = 1,
  WAVEFIT_RAGGED_N = 2,
  WAVEFIT_RAGGED_K = 3
} wavefit_ragged_axis;

/* `op` is "gemm", "grouped", "scaled" or "gemm4" with sizes M, N and K, or with its input's sizes
 * "quantize4", "dequantize4", "transpose", "cast_transpose" or "quantize8". Operands are taken to
 * be contiguous and to start on 16 bytes. A ragged axis's size is that of all groups together. */
typedef struct wavefit_problem {
  size_t struct_size;
  const char* op;
  int32_t dtype; /* a wavefit_dtype */
  int32_t rank;
  int64_t sizes[WAVEFIT_MAX_RANK];
  int32_t block_size; /* 0 means 64 */
  int32_t nested;
  int32_t untransposed;
  int32_t batch_invariant;
  int32_t extra_workgroup;
  int32_t scaling; /* 0 means WAVEFIT_PER_ROW */
  int32_t bits;
  int32_t code; /* of a 4-bit weight; 0 means WAVEFIT_NF4 */
  const int32_t* perm;
  const char* layout; /* for a, then b: 'n' if row-major, 't' if column-major; null means "nt" */
  int32_t batches;    /* or groups; 0 means 1 */
  int32_t ragged;     /* a wavefit_ragged_axis, for "grouped" */
  int32_t four_bit;   /* nonzero for "grouped" with 4-bit experts */
  int32_t always_check;
  int32_t preshuffled; /* nonzero for "scaled" or "grouped" with a preshuffled weight */
  int32_t fast_accum;
  int32_t accumulate; /* nonzero if a GEMM adds to its output */
  int32_t zeros;      /* nonzero for an integer weight with zero points */
} wavefit_problem;

typedef struct wavefit_parameter {
  const char* name;
  int64_t value;
} wavefit_parameter;

/* The library owns it, and later versions may add fields at its end. */
typedef struct wavefit_plan {
  const char* arch;
  const char* kernel; /* the main one; "none" if there is nothing to do */
  int64_t workgroups;
  int64_t threads; /* of one workgroup */
  int64_t shared_bytes;
  int64_t workspace_bytes;
  const wavefit_parameter* parameters;
  size_t parameter_count;
  const char* const* reasons;
  size_t reason_count;
} wavefit_plan;

/* A null `arch` means that of the first GPU, or else the CPU. */
WAVEFIT_API wavefit_status wavefit_plan_create(const wavefit_problem* problem, const char* arch,
                                               const wavefit_plan** plan);
WAVEFIT_API void wavefit_plan_destroy(const wavefit_plan* plan);

/* Draws, as lines of text, how a portable GEMM kernel's tiles lie in shared memory and which banks
 * a wave reads. The arguments are a plan's kernel, arch and "swapped" parameter. The text is valid
 * until this thread's next such call. */
WAVEFIT_API wavefit_status wavefit_draw_tiles(const char* kernel, const char* arch, int32_t swapped,
                                              const char** text);

/* The code object that has a plan's kernel, for an AMD `arch`. It lasts as long as the process. */
WAVEFIT_API wavefit_status wavefit_code_object(const char* kernel, const char* arch,
                                               const void** image, size_t* bytes);

/* ---- Tuning tables, and trials for a tuner (docs/tuning.md) ---- */

/* A row's cells as text, in the spelling that the library itself uses. */
typedef struct wavefit_tuning_row {
  const char* arch;
  const char* units;
  const char* op;
  const char* dtype;
  const char* shape;
  const char* tile;
  const char* detail;
  const char* kernel;
  const char* settings;
  const char* microseconds;
  const char* default_microseconds;
  const char* source;
  const char* place; /* its file and line */
  double estimate;   /* of a candidate's microseconds */
} wavefit_tuning_row;

typedef struct wavefit_tuning_table {
  const wavefit_tuning_row* rows;
  size_t row_count;
  const char* const* warnings; /* what was left out, and why */
  size_t warning_count;
} wavefit_tuning_table;

/* Reads a file as WAVEFIT_TUNING would, without applying it. A null `path` gives the shipped rows.
 */
WAVEFIT_API wavefit_status wavefit_tuning_table_read(const char* path,
                                                     const wavefit_tuning_table** table);
WAVEFIT_API void wavefit_tuning_table_destroy(const wavefit_tuning_table* table);

typedef struct wavefit_trial wavefit_trial;

/* A trial of the candidate that a row with these cells would select. If both are null, it is of the
 * planner's own choice. A trial serves one thread at a time. */
WAVEFIT_API wavefit_status wavefit_trial_create(const char* kernel, const char* settings,
                                                wavefit_trial** trial);

/* From now on, this thread's calls and plans take the trial's candidate, and a search that lacks it
 * fails. Null ends that. Gives the one that was selected before. */
WAVEFIT_API wavefit_trial* wavefit_trial_select(wavefit_trial* trial);

/* The candidates of the problem that was planned in the trial, as rows that would select them. The
 * first is the one that was taken. There are none if it was several problems, or one that no row
 * can apply to. */
WAVEFIT_API wavefit_status wavefit_trial_candidates(const wavefit_trial* trial,
                                                    const wavefit_tuning_table** table);
WAVEFIT_API void wavefit_trial_destroy(wavefit_trial* trial);

/* ---- The wave simulator (docs/dev/simulator.md) ---- */

typedef struct wavefit_simulation wavefit_simulation;

/* Totals. Later versions may add fields at its end. */
typedef struct wavefit_report {
  const char* const* kernels; /* one for each launch */
  size_t kernel_count;
  int64_t workgroups;
  int64_t idle_workgroups;
  int64_t idle_lanes;
  int64_t bank_conflicts;
  int64_t guarded_accesses;
  const wavefit_parameter* instructions; /* counts by mnemonic */
  size_t instruction_count;
} wavefit_report;

/* `target` is such as "gfx950". A simulation serves one thread at a time. */
WAVEFIT_API wavefit_status wavefit_simulation_create(const char* target,
                                                     wavefit_simulation** simulation);

/* Plans for a card with this many units, in place of the target's best-known one. With few, a small
 * problem gets the kernels of a large one. */
WAVEFIT_API wavefit_status wavefit_simulation_set_compute_units(wavefit_simulation* simulation,
                                                                int32_t compute_units);

/* From now on, this thread's calls on CPU operands run in `simulation`, or on the CPU again if it
 * is null or once it is destroyed. Gives the one that was selected before. */
WAVEFIT_API wavefit_simulation* wavefit_simulation_select(wavefit_simulation* simulation);

/* The report is valid until the simulation is next used. */
WAVEFIT_API wavefit_status wavefit_simulation_report(wavefit_simulation* simulation,
                                                     const wavefit_report** report);
WAVEFIT_API void wavefit_simulation_destroy(wavefit_simulation* simulation);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* WAVEFIT_WAVEFIT_H_ */
