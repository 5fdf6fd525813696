"""A calibrated model under other settings: the likeliest form, and a slow and a fast one for the error band."""

from dataclasses import dataclass, replace

from loadgen.core.server_settings import Settings
from loadgen.sim.model import SimulatedModel, scaled

LEAST_BAND = 0.1


@dataclass(frozen=True)
class Variants:
    likely: SimulatedModel
    slow: SimulatedModel
    fast: SimulatedModel
    caveats: list[str]
    least_loss: float = LEAST_BAND  # how far down the capacity's band reaches in any case, as a share


def variants(
    model: SimulatedModel, settings: Settings, error: float, computes: bool, mixed: bool
) -> Variants:
    """`error` is that of the model's times, as a share. `computes`: its instances surely compete for a device."""
    likely, slow, fast = (model.extended(settings.max_batch_size, slope) for slope in (1.0, None, 0.5))
    measured, ratio, caveats = model.settings.instances, settings.instances / model.settings.instances, []
    if model.device_ms and model.intake_ms and ratio > 1:
        fast = replace(fast, intake_ms=0.0)
        caveats.append(
            f"The host limited {model.name} in Offline. Only the band's top has more instances lift that."
        )
    elif model.device_ms and not model.intake_ms and ratio < 1:
        slow = _with_dearest_host(slow)
        caveats.append(
            f"With {measured} instances, the GPU's work hid what {model.name} costs the host. Fewer hide less of it, "
            "and the band's bottom has the most that it can be."
        )
    elif not model.device_ms and (mixed or ratio != 1):
        if mixed:
            likely, slow = _in_turn(likely) if computes else likely, _in_turn(slow)
        elif ratio > 1:
            shared = _in_turn(likely) if model.on_gpu else _divided(likely, ratio)
            likely, slow = shared if computes else likely, _divided(slow, ratio)
        else:
            likely, fast = _divided(likely, ratio) if computes else likely, _divided(fast, ratio)
        taken = "share the device that they have now" if computes else "do not slow each other"
        ran = f"with {measured} instance{'s' * (measured > 1)}, and never with {settings.instances}"
        caveats.append(
            f"{model.name} ran {'alone, and never beside another model' if mixed else ran}. It is taken that they "
            f"{taken}. The band covers the opposite too."
        )
    forms = likely, slow.slowed(1 + error), fast.slowed(1 / (1 + error))
    likely, slow, fast = (replace(form, settings=settings) for form in forms)
    return Variants(likely, slow, fast, caveats)


def _with_dearest_host(model: SimulatedModel) -> SimulatedModel:
    """Every query costs as much as a lone one, as far as the other instances could have hidden that."""
    assert model.device_ms
    (least, least_ms), most = min(model.service_ms.items()), max(model.service_ms)
    hidden_ms = (model.settings.instances - 1) * max(model.device_ms.values())
    most_ms = max(model.service_ms[most], min(least_ms * most / least, hidden_ms))
    return replace(model, service_ms={least: least_ms, most: most_ms})


def _in_turn(model: SimulatedModel) -> SimulatedModel:
    """The measured instances kept the device busy, so it has no more to give."""
    share = 1 / model.settings.instances
    return replace(
        model, device_ms=scaled(model.service_ms, share), service_ms=scaled(model.service_ms, 1 - share)
    )


def _divided(model: SimulatedModel, ratio: float) -> SimulatedModel:
    """The cores are dealt out among the instances."""
    return replace(model, service_ms=scaled(model.service_ms, ratio))
