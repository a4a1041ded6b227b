// The activations, in fp32.
#pragma once
#include "experts/sm90/constants.cuh"

DEVICE float times_sigmoid(float value, float argument) {
  float power, share;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(-1.4426950409f * argument));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(share) : "f"(1.0f + power));
  return value * share;
}

// Not tanh.approx, whose error is as large as fp16's rounding.
DEVICE float soft_capped(float value, float limit) {
  return limit ? limit * tanhf(value * (1 / limit)) : value;
}

// Clamps are comparisons, which let a NaN through as PyTorch does.
DEVICE float activate(float gate, float up) {
  if constexpr (ACTIVATION == swiglu) {
    return times_sigmoid(gate, gate) * up;
  } else if constexpr (ACTIVATION == geglu) {
    return times_sigmoid(gate, gate * (1.5957691216f + 0.0713548163f * gate * gate)) * up;
  } else if constexpr (ACTIVATION == situ) {
    return times_sigmoid(soft_capped(gate, LIMIT), gate) * soft_capped(up, UP_LIMIT);
  } else {
    constexpr float MOST = UP_LIMIT ? UP_LIMIT : LIMIT;
    gate = gate > LIMIT ? LIMIT : gate;
    up = up > MOST ? MOST : up < -MOST ? -MOST : up;
    return times_sigmoid(gate, ALPHA * gate) * (up + BETA);
  }
}

DEVICE float squared_relu(float value) { return value < 0.0f ? 0.0f : value * value; }
