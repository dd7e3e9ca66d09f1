"""What the user asked of `fit`, read and checked."""

import dataclasses
import os
from typing import Any

from jaxmem import _units
from jaxmem._device.targets import Target
from jaxmem._report.plan import Plan
from jaxmem._rules import Action, Policy, Rule
from jaxmem.autotune import Config


@dataclasses.dataclass(frozen=True)
class Request:
    budget: _units.Budget
    recompute: bool
    offload: bool
    rules: tuple[Rule, ...]
    plan: Plan | None
    host_budget: int | None
    target: Target | None
    tuning: Config | None

    @classmethod
    def parse(
        cls,
        budget: Any,
        recompute: Any,
        offload: Any,
        policy: Any,
        plan: Any,
        host_budget: Any,
        target: Any,
        tuning: Any,
    ) -> "Request":
        if policy is not None and not isinstance(policy, Policy):
            raise TypeError(f"policy must be made by jaxmem.policies, but is {policy!r}.")
        rules = policy._rules if policy else ()
        for action, allowed in ((Action.RECOMPUTE, recompute), (Action.OFFLOAD, offload)):
            if not isinstance(allowed, bool):
                raise TypeError(f"{action.value} must be True or False, but is {allowed!r}.")
            for rule in rules:
                if rule.action == action and not allowed:
                    raise ValueError(f"The rule {rule} contradicts {action.value}=False.")
        if isinstance(plan, str | os.PathLike):
            plan = Plan.load(plan)
        if plan is not None and not isinstance(plan, Plan):
            raise TypeError(f"plan must be a jaxmem.Plan or the path of one, but is {plan!r}.")
        if target is not None and tuning is not None:
            raise ValueError("tuning times real steps, and a step with a target cannot run.")
        return cls(
            _units.parse_budget(budget),
            recompute,
            offload,
            rules,
            plan,
            None if host_budget is None else _units.parse_size(host_budget, "host_budget"),
            None if target is None else Target.parse(target),
            None if tuning is None else Config.load(tuning),
        )

    @property
    def must_offload(self) -> bool:
        return any(rule.action == Action.OFFLOAD for rule in self.rules)

    @property
    def is_tuned(self) -> bool:
        return self.tuning is not None and self.tuning.enable
