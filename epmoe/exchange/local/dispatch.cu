// Dispatch in a world of one: copies or quantises rows of x. A warp takes one segment of one row.
//
// The staged layer gives `slots`, and gets a row for each pair, sorted by expert. The fused layer
// gathers for itself, so it needs this only to quantise each token's row.
#include "exchange/cuda/quantized_rows.cuh"

constexpr int QUANTIZE = JIT_QUANTIZE;  // a `Quantization`
constexpr int UNROLL = JIT_UNROLL;      // 16-byte loads in flight for each lane

using namespace exchange;
using Input = Segment<VALUE_VECTORS, UNROLL>;

struct LocalDispatch {
  const uint4* x;
  const int* slots;  // the pair of each row, or -1; if null, row i is token i
  uint4* rows;
  float* scales;
  int* pair_rows;  // the inverse of `slots`
  u32 count;       // of rows
};

extern "C" __global__ void __launch_bounds__(THREADS)
    local_dispatch(const __grid_constant__ LocalDispatch call) {
  const u64 item = u64(blockIdx.x) * WARPS + warp_id(), row = item / Input::PER_ROW;
  const int segment = item % Input::PER_ROW;
  // Before the wait, so that the experts' kernel is resident by the time that this one ends.
  pdl_launch_dependents();
  pdl_wait();
  if (row >= call.count) return;
  const int pair = call.slots ? call.slots[row] : 0;
  if (pair < 0) return;
  const uint4* source = call.x + (call.slots ? u64(pair / TOP_K) : row) * VALUE_VECTORS;
  Input input;
  input.load(source, segment);
  if (call.slots && segment == 0 && lane_id() == 0) call.pair_rows[pair] = row;
  uint4* target = call.rows + row * PAYLOAD_VECTORS;
  if constexpr (QUANTIZE == AS_GIVEN) {
    input.store(target, segment);
  } else {
    const float peak = QUANTIZE == TO_INT8 ? row_peak(source) : 0.f;
    const QuantizedSegment<QUANTIZE, UNROLL> quantized(input, peak);
    quantized.store(target, call.scales + row * SCALES, segment);
  }
}
