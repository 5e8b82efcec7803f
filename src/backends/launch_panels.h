// Turns a plan of panels into launches.
#pragma once

#include "backends/gpu.h"
#include "core/operands.h"
#include "plan/panels.h"

namespace wavefit {

void launch_panels(Gpu& gpu, const GemmProblem& problem, const PanelPlan& plan,
                   const Product& product, const Weight4bit& weight, void* workspace,
                   const Submission& submission);

}  // namespace wavefit
