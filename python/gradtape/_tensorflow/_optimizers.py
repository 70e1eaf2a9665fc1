"""The fused updates of `tf_keras`'s older optimizers, as the engine's ops."""

from collections.abc import Callable

from gradtape._arrays._value import Value
from gradtape._tensorflow._kernel import Kernel


def _momentum(op: Kernel, new: Value, new_velocity: Value, *inputs: Value) -> None:
    ops, (weight, velocity, rate, gradient, momentum) = op.ops, inputs
    step = ops.mul(gradient, rate)
    ops.sub(ops.mul(velocity, momentum), step, out=new_velocity)
    looks_ahead = op.attribute("use_nesterov", False)
    ops.add(weight, ops.sub(ops.mul(new_velocity, momentum), step) if looks_ahead else new_velocity, out=new)


def _adam(op: Kernel, new: Value, new_mean: Value, new_square: Value, *inputs: Value) -> None:
    ops, (weight, mean, square, first_power, second_power, rate, first, second, epsilon, gradient) = op.ops, inputs

    def rest(share: Value) -> Value:
        return ops.sub(ops.constant(1, share), share)

    ops.add(mean, ops.mul(ops.sub(gradient, mean), rest(first)), out=new_mean)
    ops.add(square, ops.mul(ops.sub(ops.mul(gradient, gradient), square), rest(second)), out=new_square)
    rate, direction = ops.div(ops.mul(rate, ops.sqrt(rest(second_power))), rest(first_power)), new_mean
    if op.attribute("use_nesterov", False):
        direction = ops.add(ops.mul(new_mean, first), ops.mul(gradient, rest(first)))
    ops.sub(weight, ops.div(ops.mul(direction, rate), ops.add(ops.sqrt(new_square), epsilon)), out=new)


LOWERINGS: dict[str, Callable[..., object]] = {
    "ResourceApplyGradientDescent": lambda op, new, weight, rate, gradient: op.ops.sub(
        weight, op.ops.mul(gradient, rate), out=new
    ),
    "ResourceApplyKerasMomentum": _momentum,
    "ResourceApplyAdam": _adam,
}
