"""`not-finite`: finds the rank and the step at which a NaN or an infinity first appeared."""

from collections.abc import Sequence

from rankcall.diagnose.training.common import HostOf, warning
from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.finding import Finding
from rankcall.model.training import Skipping, Spoilt

_RESUME = "Resume from a checkpoint from before that step."
_FIX_LOSS = "Look at that step's batch for NaN, empty targets or extreme values, and at logs and divisions in the loss."
_FIX_GRADIENTS = (
    "Look for sqrt, pow, norm or acos at the edge of its range, or a NaN in the unused branch of a `torch.where`. "
    "`torch.autograd.set_detect_anomaly(True)` names the operation."
)
_FIX_UPDATE = (
    "Look for a division by zero in the optimizer. Adam on fp16 weights needs a larger eps, or weights in fp32."
)


def spoilt(samples: Sequence[Spoilt], world: int, host_of: HostOf) -> Finding:
    """One reduction gives a NaN to every rank, so its origin is the rank whose own loss had it first."""
    step = min(each.step for each in samples)
    earliest = [each for each in samples if each.step == step]
    named = min(earliest, key=lambda each: (not each.first, each.rank))
    exact = step == named.after + 1
    start = min((each.loss_from for each in earliest if each.loss_from), default=None)
    origin = [each.rank for each in earliest if start and each.loss_from == start]
    spared = [each for each in earliest if each.has_loss and each.rank not in origin]
    ranks: Sequence[int] = ()
    evidence = [_weights(named)]
    proven = bool(named.first) and (len(samples) == world or bool(start))  # A rank not heard may have the origin.
    if start and (exact or spared or len(earliest) < len(samples)):
        ranks, fix = origin, _FIX_LOSS
        summary = f"The loss of {words.ranks(origin)} became NaN or infinite at step {start:,}."
        if spared:
            evidence.append(f"The loss of {words.ranks(each.rank for each in spared)} was still finite at that step.")
    elif start:
        ranks, fix = origin if len(origin) < world else (), f"{_FIX_LOSS} If they are sound: {_FIX_GRADIENTS}"
        summary = f"The loss of {words.ranks(origin)} has been NaN or infinite since step {start:,}."
        if start - 1 > named.after:
            evidence.append(f"It began either in that loss, or in the gradients or the update of step {start - 1:,}.")
    elif exact and any(each.gradients for each in earliest):
        summary, fix = f"The gradients became NaN or infinite at step {step:,}.", _FIX_GRADIENTS
        if spared:
            evidence.append(f"The loss of {words.ranks(each.rank for each in spared)} was finite at that step.")
        if world > 1:
            evidence.append("Gradients are read after their reduction, so the rank that it came from is not known.")
    elif exact:
        summary, fix = f"The optimizer's update made weights NaN or infinite at step {step:,}.", _FIX_UPDATE
        evidence.append("Neither the loss nor the gradients of that step showed a NaN or an infinity.")
        proven = False  # The script may have written to the weights, or the optimizer cleared the gradients.
    else:
        summary = f"Weights became NaN or infinite between steps {named.after + 1:,} and {step:,}."
        fix = _FIX_GRADIENTS
    return warning(Code.NOT_FINITE, summary, evidence, f"{fix} {_RESUME}", host_of, ranks=ranks, proven=proven)


def _weights(sample: Spoilt) -> str:
    if not sample.first:
        return f"It stayed so until the last step, {sample.step:,}. The script had freed its weights by then."
    counts = f"{sample.count:,} of {words.counted(sample.of, 'parameter')} held a NaN or an infinity"
    return f"After step {sample.step:,}, {counts}. The first is {sample.first}."


def skipping(samples: Sequence[Skipping], host_of: HostOf) -> Finding:
    first = min(samples, key=lambda each: each.step)
    origin = [each.rank for each in samples if each.loss]
    where = f"The loss of {words.ranks(origin)} is NaN or infinite." if origin else "The loss itself is finite."
    return warning(
        Code.NOT_FINITE,
        "The loss scaler skips every step, so the model does not learn.",
        [
            f"It found NaN or infinite gradients at each of steps {first.step - first.skips + 1:,} to {first.step:,}, "
            f"and its scale has fallen to {first.scale:.3g}.",
            where,
        ],
        "Look for NaN in the data. If the forward pass overflows fp16, train in bf16." if origin else _FIX_GRADIENTS,
        host_of,
        ranks=origin,
    )
