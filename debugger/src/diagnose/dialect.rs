//! Explanations and advice are written for PyTorch. This puts them in the engine's terms.

/// Each phrase for PyTorch, and what takes its place.
const PHRASES: &[(&str, &str)] = &[
    ("PyTorch", "the engine"),
    ("a Python number", "a plain number"),
    ("torch.where", "choose"),
    ("torch.zeros", "Tensor::zeros"),
    ("torch.finfo(dtype).min", "the dtype's lowest number"),
    ("autocast(enabled=False)", "autocast(DType::F32, ..)"),
    ("create_graph=True", "create_graph"),
    ("reduction=\"sum\"", "Reduction::Sum"),
    ("correction=0", "a correction of 0"),
    (", or pass log_target=True", ""),
    (", or pass zero_infinity=True", ""),
    (" or logsigmoid", ""),
    ("x / y.clamp_min(1e-6)", "x.div(y.clamp_min(1e-6)?)"),
    ("1 / x.clamp_min(1e-6)", "x.clamp_min(1e-6)?.reciprocal()"),
    ("x.clamp_min(1e-12).", "x.clamp_min(1e-12)?."),
    ("(x + eps).", "x.add(eps)?."),
    ("(x + 1e-12).", "x.add(1e-12)?."),
    ("(x.pow(2).sum(dim) + 1e-12).", "x.pow(2)?.sum_dims(dims, keepdim)?.add(1e-12)?."),
    ("(x.var(dim) + 1e-12).", "x.var(dims, correction, keepdim)?.add(1e-12)?."),
];

pub(super) fn for_engine(text: &mut String) {
    for (torch, engine) in PHRASES {
        *text = text.replace(torch, engine);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WORDING: [&str; 3] = [include_str!("explain.rs"), include_str!("hazards.rs"), include_str!("report.rs")];

    #[test]
    fn every_phrase_is_in_use_and_no_python_is_left() {
        let mut wording = WORDING.concat().replace("\\\"", "\"");
        for (torch, _) in PHRASES {
            assert!(wording.contains(torch), "{torch}");
        }
        for_engine(&mut wording);
        for python in ["torch.", "Python", "=True", "=False"] {
            assert!(!wording.contains(python), "{python}");
        }
    }
}
