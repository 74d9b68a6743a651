"""The API for training gates inside the caller's own loop."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from compressor.analysis.units import Analysis
from compressor.core.measurement_cache import MeasurementCache
from compressor.core.settings import Settings
from compressor.cost.profiler import LatencyProfiler
from compressor.gates.adam import AdamMoments
from compressor.gates.base import BudgetConstraint
from compressor.gates.gated import GatedNetwork, restrict_gates
from compressor.gates.l0 import L0Gates
from compressor.graph.network import Network
from compressor.pipeline.capture import analyze_model, export_dense
from compressor.search.goals import (
    Goal,
    create_size_goals,
    require_prunable_units,
)
from compressor.transforms.cut import check_cut, cut_network
from exporters.errors import InputError, wrap_library_errors
from exporters.program import Program
from exporters.resizing import resize_batch
from exporters.signature import Example, ForwardSignature

GOAL_OPTIONS = {"speedup", "macs", "params", "keep", "batch", "threads", "length", "provider"}
OPTIONS = GOAL_OPTIONS | {"dynamic_size", "sampling", "test_gate", "beta", "gamma", "zeta"}


class GatedModel(nn.Module):
    """A copy of a model whose gates are sampled in train mode, and equal the cut in eval mode.

    `parameters()` holds only the weights. The gates need a much higher learning rate, so their
    own optimizer steps after each backward pass through `penalty()`. `state_dict()` holds the
    weights and, under `gates.`, the logits and the state of their optimizer and controller.
    """

    def __init__(self, model: nn.Module, example: Example, steps: int, settings: Settings) -> None:
        super().__init__()
        program, analysis = analyze_model(
            model, ForwardSignature.from_module(model).bind(example), settings
        )
        self.goal = self._create_goal(program, analysis, settings)
        self.analysis, self.network = analysis, analysis.network
        self.cost = self.goal.cost_model.predict_cost(analysis)
        budget = BudgetConstraint(
            self.cost.evaluate_units, self.goal.budget, torch.zeros(analysis.unit_count)
        )
        self.gates = L0Gates(GatedNetwork(analysis), budget, settings)
        self.total_steps, self.step_count = steps, 0
        self._penalty_logits: Tensor | None = None
        self._is_open: Tensor | None = None
        self.train(model.training)

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Any:
        self._apply_pending_step()
        inputs = self.network.bind(*args, **kwargs)
        return (
            self.gates(inputs)
            if self.training
            else self.gates.gated_network(inputs, self.compute_final_gates())
        )

    def penalty(self) -> Tensor:
        """Return expected cost / budget. Add it to the loss unscaled: its weight is controlled."""
        self._apply_pending_step()
        # A separate leaf keeps the cost's gradient apart from the loss's until they are weighted.
        if self._penalty_logits is None:
            self._penalty_logits = self.gates.logits.detach().requires_grad_()
        probabilities = self.gates.compute_open_probability(self._penalty_logits)
        return (self.cost.evaluate_units(probabilities) / self.goal.budget).float()

    def compute_final_gates(self) -> Tensor:
        """Return the test-time gates, projected onto the budget; shape [units]."""
        self._apply_pending_step()
        if self._is_open is None:
            logits = self.gates.logits.detach()
            with self.network.use_cpu_eval_mode():
                self._is_open = self.goal.select_final_units(self.analysis, logits)
        return restrict_gates(self.gates.compute_test_gates(), self._is_open)

    def _create_goal(self, program: Program, analysis: Analysis, settings: Settings) -> Goal:
        require_prunable_units(analysis)
        self._workspace = tempfile.TemporaryDirectory()
        dense_path = Path(self._workspace.name, "dense.onnx")
        profiler = LatencyProfiler(analysis.network, dense_path, settings, MeasurementCache())
        if settings.goal.speedup:
            export_dense(program, dense_path, settings)
        return create_size_goals(analysis, analysis, profiler, settings)[-1]

    def _apply_pending_step(self) -> None:
        """Step the gates if a backward pass has reached `penalty()`; skip non-finite gradients."""
        if self._penalty_logits is None or (cost_gradient := self._penalty_logits.grad) is None:
            return
        gradients = self.gates.logits.grad, cost_gradient
        if all(gradient is not None and gradient.isfinite().all() for gradient in gradients):
            self.step_count += 1
            with torch.enable_grad():
                self.gates.step(self.step_count / self.total_steps, cost_gradient)
        self.gates.logits.grad = self._penalty_logits = self._is_open = None

    def _get_gate_tensors(self) -> dict[str, Tensor]:
        """Return the gates' state. Keys and shapes are constant, as `load_state_dict` requires."""
        self._apply_pending_step()
        state = self.gates.create_snapshot()
        zeros = torch.zeros_like(state.logits)
        moments = state.moments or AdamMoments(torch.zeros(()), zeros, zeros.clone())
        return {
            "gates.logits": state.logits,
            "gates.step_count": torch.tensor(self.step_count),
            "gates.exp_avg": moments.exp_avg,
            "gates.exp_avg_sq": moments.exp_avg_sq,
            "gates.accumulated_lag": torch.tensor(state.accumulated_lag, dtype=torch.float64),
            "gates.loss_gradient_norm": torch.tensor(state.loss_gradient_norm, dtype=torch.float64),
            # Stored because a speed goal selects units by timing. All false if not yet selected.
            "gates.is_open": zeros.bool() if self._is_open is None else self._is_open,
        }

    def _set_gate_tensors(self, tensors: dict[str, Tensor]) -> None:
        self.step_count = int(tensors["gates.step_count"])
        step = torch.tensor(float(self.step_count))
        snapshot = replace(
            self.gates.create_snapshot(),
            logits=tensors["gates.logits"],
            moments=AdamMoments(step, tensors["gates.exp_avg"], tensors["gates.exp_avg_sq"]),
            progress=self.step_count / self.total_steps,
            accumulated_lag=float(tensors["gates.accumulated_lag"]),
            loss_gradient_norm=float(tensors["gates.loss_gradient_norm"]),
        )
        self.gates.restore(snapshot)
        is_open = tensors["gates.is_open"].to("cpu", torch.bool, copy=True)
        self._is_open = is_open if is_open.any() else None

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + key: x for key, x in self._get_gate_tensors().items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        tensors = self._get_gate_tensors()
        for key, current in tensors.items():
            if (stored := state_dict.pop(prefix + key, None)) is None:
                missing_keys.append(prefix + key)
            elif stored.shape != current.shape:
                shapes = f"{list(stored.shape)}, but the model has {list(current.shape)}"
                error_msgs.append(f"size mismatch for {prefix + key}: the state has {shapes}")
            else:
                tensors[key] = stored
        self._set_gate_tensors(tensors)
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


@wrap_library_errors()
def attach_gates(
    model: nn.Module, example: Example, *, steps: int = 500, **options: Any
) -> GatedModel:
    """Return a gated copy of `model`, which is captured with the inputs `example`.

    Args:
        steps: the number of backward passes after which the gates are close to the goal.
        options: one of `speedup`, `macs` and `params`, and any other of `OPTIONS`.
    """
    settings = Settings.from_options(options)
    if unsupported := options.keys() - OPTIONS:
        raise InputError(f"attach_gates has no use for {unsupported.pop()}; compress takes it")
    if settings.goal.primary[0] == "max_drop" or steps < 1:
        raise InputError("attach_gates needs speedup, macs or params, and at least one step")
    return GatedModel(model, example, steps, settings)


@wrap_library_errors()
def cut(gated: GatedModel) -> Network:
    """Return the pruned model in eval mode, after checking that it equals `gated`."""
    z, analysis = gated.compute_final_gates(), gated.analysis
    with analysis.network.use_cpu_eval_mode():
        pruned = cut_network(analysis, z)
        check_cut(analysis, z, pruned, resize_batch(pruned.example, 3))
    return pruned
