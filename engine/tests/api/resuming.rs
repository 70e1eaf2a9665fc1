use gradtape_engine::nn::{Linear, Module};
use gradtape_engine::optim::{Adam, Optimizer, Sgd};
use gradtape_engine::{DType, Device, Reduction, Result, Tensor};

fn new_run() -> Result<(Module, Linear, Adam)> {
    let model = Module::root(&Device::cpu());
    let layer = Linear::new(model.child("layer"), 4, 4)?;
    let optimizer = Adam::adamw(model.parameters(), 0.1);
    Ok((model, layer, optimizer))
}

fn trained(layer: &Linear, optimizer: &mut impl Optimizer) -> Result<Vec<f32>> {
    for _ in 0..3 {
        let x = Tensor::randn(&[8, 4], DType::F32, layer.weight().device())?;
        optimizer.zero_grad();
        layer.forward(&x)?.mse_loss(&x, Reduction::Mean)?.backward()?;
        optimizer.step()?;
    }
    layer.weight().to_vec()
}

#[test]
fn a_resumed_run_has_the_same_bits() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let [weights, state] = ["weights", "state"].map(|name| folder.path().join(name));
    let (model, layer, mut optimizer) = new_run()?;
    trained(&layer, &mut optimizer)?;
    model.save(&weights)?;
    optimizer.group().save(&state)?;

    let (resumed, its_layer, mut its_optimizer) = new_run()?;
    resumed.load(&weights)?;
    its_optimizer.group().load(&state)?;
    resumed.device().set_random_state(model.device().random_state());
    assert!(its_optimizer.group().load(&weights).unwrap_err().to_string().contains("is no state"));
    assert_eq!(trained(&its_layer, &mut its_optimizer)?, trained(&layer, &mut optimizer)?);
    Ok(())
}

#[test]
fn a_parameter_counts_once_and_none_is_a_mistake() -> Result<()> {
    let ((once, layer, _), (twice, its_layer, _)) = (new_run()?, new_run()?);
    let doubled = [twice.parameters(), twice.parameters()].concat();
    assert_eq!(
        trained(&its_layer, &mut Sgd::new(doubled, 0.1))?,
        trained(&layer, &mut Sgd::new(once.parameters(), 0.1))?
    );
    assert!(Sgd::new(Vec::new(), 0.1).step().unwrap_err().to_string().contains("no parameters"));
    Ok(())
}

#[test]
fn a_loss_refuses_a_target_that_would_enlarge_it() -> Result<()> {
    let labels = Tensor::ones(&[5], DType::F32, &Device::cpu())?;
    assert!(labels.unsqueeze(1)?.mse_loss(&labels, Reduction::Mean).unwrap_err().to_string().contains("f32[5, 1]"));
    Ok(())
}
