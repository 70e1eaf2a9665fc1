//! Other ways for PyTorch to compute the same step.

use gradtape_ops::Product;
use gradtape_recorder::format::Facts;
use std::collections::BTreeSet;

pub(super) struct Alternative {
    pub name: &'static str,
    /// What does the same in the user's program.
    pub switch: &'static str,
    /// The ops that it changes.
    ops: &'static [Product],
    /// Given the recorded settings, and whether the device is the CPU.
    is_other: fn(&Facts, bool) -> bool,
    /// The ends of the settings' names, and their new values.
    settings: &'static [(&'static str, &'static str)],
    /// The fused kernels that `_alternatives.py` is to replace.
    plain: &'static str,
}

const PRODUCTS: &[Product] = &[Product::Matrix, Product::Convolution, Product::Recurrent];

fn is_on(settings: &Facts, name: &str) -> bool {
    settings.get(name).is_none_or(|value| value == "True")
}

static ALTERNATIVES: [Alternative; 4] = [
    Alternative {
        name: "the math attention back end",
        switch: "with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):",
        ops: &[Product::Attention],
        is_other: |_, _| true,
        settings: &[],
        plain: "attention",
    },
    Alternative {
        name: "TF32 off",
        switch: "torch.backends.fp32_precision = \"ieee\"  # and no lower precision for any one library",
        ops: PRODUCTS,
        is_other: |settings, is_cpu| {
            let mut own = settings.iter().filter(|(name, _)| name.starts_with("mkldnn") == is_cpu);
            own.any(|(_, value)| ["tf32", "bf16"].contains(&value.as_str()))
        },
        settings: &[("fp32_precision", "ieee")],
        plain: "",
    },
    Alternative {
        name: "cuDNN off",
        switch: "torch.backends.cudnn.enabled = False",
        ops: &[Product::Convolution],
        is_other: |settings, is_cpu| !is_cpu && is_on(settings, "cudnn.enabled"),
        settings: &[("cudnn.enabled", "False")],
        plain: "",
    },
    Alternative {
        name: "oneDNN off",
        switch: "torch.backends.mkldnn.enabled = False",
        ops: PRODUCTS,
        is_other: |settings, is_cpu| is_cpu && is_on(settings, "mkldnn.enabled"),
        settings: &[("mkldnn.enabled", "False")],
        plain: "onednn",
    },
];

impl Alternative {
    pub fn applied_to(&self, settings: &Facts) -> Facts {
        let mut settings = settings.clone();
        for (name, value) in &mut settings {
            if let Some((_, new)) = self.settings.iter().find(|(end, _)| name.ends_with(end)) {
                *value = (*new).to_owned();
            }
        }
        settings.insert("replay.plain".to_owned(), self.plain.to_owned());
        settings
    }
}

/// Those that can change a replay with these products and settings.
pub(super) fn applying_to(products: &BTreeSet<Product>, settings: &Facts, is_cpu: bool) -> Vec<&'static Alternative> {
    let has_op = |it: &Alternative| it.ops.iter().any(|product| products.contains(product));
    ALTERNATIVES.iter().filter(|it| has_op(it) && (it.is_other)(settings, is_cpu)).collect()
}
