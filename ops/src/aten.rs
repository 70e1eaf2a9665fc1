//! From ATen's names, which PyTorch and the engine use, to the rows of the table.

use crate::{Lists, Traits, rows};
use rustc_hash::FxHashMap;
use std::sync::LazyLock;

/// A row as the plain op has it, in place, as `foreach`, and as both.
type Forms = [Traits; 4];

fn forms(row: Traits) -> Forms {
    let foreach = Traits { pointwise: false, ..row.lists(Lists::Foreach) };
    [row, row.in_place(), foreach, foreach.in_place()]
}

static ROWS: LazyLock<FxHashMap<&str, Forms>> =
    LazyLock::new(|| rows().map(|(name, row)| (name, forms(*row))).collect());
static UNKNOWN: LazyLock<Forms> = LazyLock::new(|| forms(Traits::UNKNOWN));
static CUSTOM: LazyLock<Forms> = LazyLock::new(|| forms(Traits::CUSTOM));

/// A name such as `aten._foreach_add_.List`, taken apart.
struct Name<'a> {
    namespace: &'a str,
    base: &'a str,
    overload: &'a str,
    in_place: bool,
    foreach: bool,
}

impl<'a> Name<'a> {
    fn parse(full: &'a str) -> Name<'a> {
        let (namespace, rest) = full.split_once('.').unwrap_or(("", full));
        let (family, overload) = rest.split_once('.').unwrap_or((rest, ""));
        let plain = family.strip_prefix("_foreach_");
        let base = plain.unwrap_or(family).trim_matches('_');
        // Of Python's operators, `__iand__` works in place and `__and__` does not.
        let in_place = family.strip_prefix("__").map_or(family.ends_with('_'), |operator| operator.starts_with('i'));
        Name { namespace, base, overload, in_place, foreach: plain.is_some() }
    }

    /// `None` for an op that is not PyTorch's own, or needs no row.
    fn row(&self) -> Option<&'a str> {
        Some(match (self.namespace, self.base) {
            ("aten", "add") if self.overload == "Tensor" && !self.in_place && !self.foreach => "add_tensors",
            ("aten", base) => base,
            ("c10d" | "_c10d_functional", base) => match base {
                "send" | "isend" => "send",
                "recv" | "recv_any_source" | "irecv" => "receive",
                "batch_p2p_ops" => "batch_of_messages",
                "broadcast" => "broadcast",
                "gather" | "gather_into_tensor" => "gather_to_root",
                "allgather" | "allgather_base" | "all_gather_into_tensor" | "all_gather_into_tensor_out" => {
                    "all_gather"
                }
                "reduce_scatter" | "reduce_scatter_base" | "reduce_scatter_tensor" => "reduce_scatter",
                "reduce_scatter_tensor_coalesced" | "reduce_scatter_tensor_out" => "reduce_scatter",
                "barrier" | "monitored_barrier" => "barrier",
                "wait_tensor" | "wait_tensors" | "wrap_tensor_autograd" => "wait",
                _ => return None,
            },
            ("fsdp", "all_gather_copy_in") => "copy_shards_in",
            ("fsdp", "all_gather_copy_out") => "copy_shards_out",
            ("fsdp", "split_with_sizes_copy" | "chunk_cat" | "chunk_cat_mixed_dtype") => "copy_shards",
            _ => return None,
        })
    }
}

/// The row of an op such as `aten.add_.Tensor`.
pub fn traits(name: &str) -> &'static Traits {
    let name = Name::parse(name);
    let forms = name.row().map_or(&*CUSTOM, |row| ROWS.get(row).unwrap_or(&UNKNOWN));
    &forms[usize::from(name.in_place) + 2 * usize::from(name.foreach)]
}

/// `add` for `aten.add.Tensor`, `aten.add_.Tensor` and `aten._foreach_add_.List` alike.
pub fn base_name(name: &str) -> &str {
    Name::parse(name).base
}

/// `layer_norm` for `aten.native_layer_norm.default`, as a user calls it.
pub fn public_name(name: &str) -> &str {
    base_name(name).trim_start_matches("native_")
}

/// `addmm` for `aten.addmm.default`. Another namespace than ATen's stays.
pub fn short_name(name: &str) -> &str {
    let without_overload = name.rsplit_once('.').map(|(name, _)| name).filter(|name| name.contains('.'));
    let name = without_overload.unwrap_or(name);
    name.strip_prefix("aten.").unwrap_or(name)
}

/// The packet and the overload by which `torch.ops.aten` has an op.
pub fn packet_and_overload(name: &str) -> Option<(&str, &str)> {
    name.strip_prefix("aten.")?.split_once('.')
}

/// Whether an autograd node, such as `LogSoftmaxBackward0`, is named after an op.
pub fn is_node_of(node: &str, op: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = char> {
        name.chars().filter(char::is_ascii_alphanumeric).map(|letter| letter.to_ascii_lowercase())
    }
    let (node, op) = (node.split("Backward").next().unwrap_or(node), base_name(op));
    [op, op.trim_end_matches("_forward")].into_iter().any(|op| letters(node).eq(letters(op)))
}

/// The class of a custom function, from the name of its autograd node.
pub fn function_of_node(node: &str) -> Option<&str> {
    node.strip_suffix("Backward")
}

/// Whether an autograd node adds to a parameter's gradient.
pub fn is_accumulator(node: &str) -> bool {
    node.ends_with("AccumulateGrad")
}

/// The row of the op that an autograd node is named after.
pub fn traits_of_node(node: &str) -> &'static Traits {
    rows().find(|(op, _)| is_node_of(node, op)).map_or(&Traits::UNKNOWN, |(_, row)| row)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Collective, Saves, Special};

    #[test]
    fn all_forms_of_an_op_share_its_row() {
        let (plain, other) = (traits("aten.sqrt.default"), traits("aten._foreach_sqrt_.default"));
        assert!(plain.hazard.is_some());
        assert_eq!(*other, plain.in_place().lists(Lists::Foreach));
    }

    #[test]
    fn an_operator_works_in_place_only_in_its_augmented_form() {
        assert_eq!(["aten.__iand__.Tensor", "aten.__and__.Tensor"].map(|name| traits(name).in_place), [true, false]);
    }

    #[test]
    fn a_custom_op_is_not_judged_by_its_name() {
        assert_eq!(*traits("mine.mse_loss.default"), Traits::CUSTOM);
        assert_eq!(*traits("aten.not_in_the_table.default"), Traits::UNKNOWN);
        assert_eq!(traits("c10d.gather_.default").collective, Some(Collective::Gather));
    }

    #[test]
    fn only_the_plain_sum_of_two_tensors_accumulates() {
        let names = ["aten.add.Tensor", "aten.add_.Tensor", "aten.add.Scalar", "aten._foreach_add.Tensor"];
        assert_eq!(names.map(|name| traits(name).is(Special::Accumulate)), [true, false, false, false]);
    }

    #[test]
    fn a_node_leads_to_its_op() {
        assert!(is_node_of("LogSoftmaxBackward0", "aten._log_softmax.default"));
        assert!(!is_node_of("LogSoftmaxBackward0", "aten.log.default"));
        assert_eq!(traits_of_node("ReluBackward0").saves, Saves::Result);
        assert_eq!(traits_of_node("CdistBackward0"), traits("aten._cdist_forward.default"));
    }
}
