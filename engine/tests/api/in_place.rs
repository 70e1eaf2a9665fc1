//! Views, and writing in place.

use crate::{assert_fails, check_gradients, grad_of, leaf, vector};
use gradtape_engine::{DType, Device, ErrorKind::*, Result, Tensor, no_grad};

#[test]
fn a_write_to_a_view_reaches_the_base() -> Result<()> {
    check_gradients(|x| {
        let y = x.copy()?;
        y.select(0, 1)?.mul_(x.select(0, 2)?)?;
        y.t()?.slice_by(0, 1.., 2)?.mul_(0.5)?;
        y.diagonal(1, 0, 1)?.zero_()?;
        Ok(y)
    })
}

#[test]
fn a_write_to_the_base_reaches_earlier_views() -> Result<()> {
    check_gradients(|x| {
        let y = x.copy()?;
        let (column, repeated) = (y.slice(1, 2..3)?, y.select(0, 0)?.expand(&[3, 4])?);
        let windows = y.unfold(1, 2, 1)?;
        y.mul_(x)?;
        column.add(repeated)?.add(windows.sum()?.div(8)?)
    })
}

#[test]
fn a_write_to_one_part_reaches_its_siblings() -> Result<()> {
    check_gradients(|x| {
        let y = x.copy()?;
        let ([left, right], row) = (y.chunk(1)?, y.select(0, 1)?);
        left.add_(&right)?;
        right.relu_()?;
        Tensor::cat(&[left.flatten(0, 1)?, right.flatten(0, 1)?, row], 0)
    })
}

#[test]
fn a_buffer_gains_a_gradient_from_what_is_written_into_it() -> Result<()> {
    check_gradients(|x| {
        let buffer = Tensor::zeros(&[5, 4], DType::F64, x.device())?;
        let early = buffer.slice(0, 1..)?;
        for (at, row) in (0..).zip(x.unbind(0)?) {
            buffer.select(0, at + 1)?.copy_(&row.add(buffer.select(0, at)?)?.tanh()?)?;
        }
        Ok(early)
    })
}

#[test]
fn a_tensor_may_be_both_sides_of_a_write() -> Result<()> {
    check_gradients(|x| {
        let y = x.copy()?;
        y.mul_(&y)?;
        y.slice(1, 1..)?.add_(y.slice(1, ..3)?)?;
        y.div(4)
    })
}

#[test]
fn a_write_may_overwrite_a_view_that_its_derivative_needs() -> Result<()> {
    check_gradients(|x| {
        let y = x.copy()?;
        y.mul_(y.select(0, 0)?)?;
        y.div(4)
    })?;
    let x = vector(&[2.0, 3.0], &Device::cpu())?;
    let y = x.copy()?;
    y.mul_(y.detach()?)?;
    y.sum()?.backward()?;
    assert_eq!(grad_of(&x)?, [2.0, 3.0]);
    Ok(())
}

#[test]
fn overlapping_operands_are_read_before_they_are_written() -> Result<()> {
    let x = Tensor::arange(0, 4, DType::I64, &Device::cpu())?.view(&[2, 2])?;
    x.add_(x.t()?)?;
    assert_eq!(x.to_vec::<i64>()?, [0, 3, 3, 6]);
    Ok(())
}

#[test]
fn a_broadcast_view_cannot_be_written() -> Result<()> {
    let x = Tensor::zeros(&[3], DType::F32, &Device::cpu())?;
    assert_fails(x.expand(&[2, 3])?.add_(1), Invalid, &["aten.add_", "f32[2, 3]"]);
    assert_eq!(x.to_vec::<f32>()?, [0.0; 3]);
    Ok(())
}

#[test]
fn backward_refuses_a_saved_tensor_that_has_changed() -> Result<()> {
    let writes: [fn(&Tensor) -> Result<()>; 3] = [|y| y.add_(1), |y| y.select(0, 0)?.zero_(), |y| y.detach()?.fill_(2)];
    for write in writes {
        let y = leaf(&[3], &Device::cpu())?.exp()?;
        let loss = y.sum()?;
        write(&y)?;
        assert_fails(loss.backward(), Autograd, &["ExpBackward0", "f64[3]", "modified", "version 1, not 0"]);
    }
    Ok(())
}

#[test]
fn a_change_to_what_was_not_saved_is_harmless() -> Result<()> {
    let x = vector(&[1.0, 2.0], &Device::cpu())?;
    let y = x.add(1)?;
    let loss = y.mul(3)?.sum()?;
    y.zero_()?;
    loss.backward()?;
    assert_eq!(grad_of(&x)?, [3.0, 3.0]);
    Ok(())
}

#[test]
fn a_leaf_is_written_only_under_no_grad() -> Result<()> {
    let x = vector(&[1.0, 2.0], &Device::cpu())?;
    assert_fails(x.add_(1), Autograd, &["leaf", "no_grad"]);
    assert_fails(x.select(0, 0)?.zero_(), Autograd, &["leaf"]);
    no_grad(|| x.select(0, 0)?.add_(4))?;
    x.pow(2)?.sum()?.backward()?;
    assert_eq!(grad_of(&x)?, [10.0, 4.0]);
    Ok(())
}

#[test]
fn a_view_from_no_grad_cannot_change_a_graph_unseen() -> Result<()> {
    let x = leaf(&[3], &Device::cpu())?;
    let y = x.copy()?;
    let part = no_grad(|| y.slice(0, 1..))?;
    assert_fails(part.mul_(x.slice(0, 1..)?), Autograd, &["view", "no_grad"]);
    assert_fails(part.mul_(2), Autograd, &["view", "no_grad"]);
    Ok(())
}
