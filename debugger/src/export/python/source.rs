//! Python text for recorded ops. A trace's own text only ever becomes a comment, a quoted string or a checked name.

use crate::node::is_torch;
use crate::report::Array;
use crate::{Error, Node, Place, STAMP, unanswerable};
use base64::Engine;
use gradtape_kernels::{DType, Layout};
use gradtape_ops::aten;
use gradtape_recorder::format::{Argument, Effect, EventId, Phase, Tensor};
use itertools::Itertools;
use rustc_hash::FxHashMap;
use std::fmt::Write;

const MOST_SPELT_OUT: u64 = 64;
const LINE_LETTERS: usize = 112;
/// An op reaches a file or a peer only by being told its name, so text is allowed only where it picks a method
/// or goes into a message.
const TEXT_PARAMETERS: [&str; 8] =
    ["approximate", "mode", "padding", "reduce", "rounding_mode", "UPLO", "api_name", "assert_msg"];

const UNPACK: &str = "def unpack(dtype, shape, text):
    return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=dtype).reshape(shape).to(device)
";
const LAID_OUT: &str = "def laid_out(values, strides):
    return torch.empty_strided(values.shape, strides, dtype=values.dtype, device=device).copy_(values)
";

pub fn comment(text: &str) -> String {
    let plain = |letter: char| if letter.is_ascii_graphic() || letter.is_alphanumeric() { letter } else { ' ' };
    // A comment near the top could otherwise declare the file's encoding.
    format!("# {}", text.chars().map(plain).collect::<String>().trim().replace("coding", "cod ing"))
}

pub fn quoted(text: &str) -> String {
    let letter = |letter: char| match letter {
        '"' | '\\' => format!("\\{letter}"),
        ' '..='~' => letter.to_string(),
        _ => format!("\\U{:08x}", u32::from(letter)),
    };
    format!("\"{}\"", text.chars().map(letter).join(""))
}

fn checked(name: &str) -> Result<&str, Error> {
    let is_name = name.starts_with(|first: char| !first.is_ascii_digit())
        && !name.starts_with("__")
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
    if is_name { Ok(name) } else { unanswerable(format!("a script cannot have the name {name:?}")) }
}

pub fn dtype_name(dtype: DType) -> String {
    let name = dtype.name();
    let long = match name.find(|letter: char| letter.is_ascii_digit()).map(|at| name.split_at(at)) {
        Some(("f", bits)) if bits.starts_with("8e") => format!("float8_{}", &bits[1..]),
        Some(("f", bits)) => format!("float{bits}"),
        Some(("bf", bits)) => format!("bfloat{bits}"),
        Some(("i", bits)) => format!("int{bits}"),
        Some(("u", bits)) => format!("uint{bits}"),
        Some(("c", bits)) => format!("complex{bits}"),
        _ => name.to_owned(),
    };
    format!("torch.{long}")
}

fn float(value: f64) -> String {
    if value.is_nan() { "nan".to_owned() } else { format!("{value:?}") }
}

/// The fewest digits that give this very element.
fn element(value: f64, dtype: DType) -> String {
    match dtype {
        DType::Bool => (if value == 0.0 { "False" } else { "True" }).to_owned(),
        DType::F64 => float(value),
        _ if dtype.is_float() => float(format!("{:e}", value as f32).parse().unwrap_or(value)),
        _ => (value as i64).to_string(),
    }
}

fn has_text(argument: &Argument) -> bool {
    match argument {
        Argument::List(items) => items.iter().any(has_text),
        other => matches!(other, Argument::Text(_)),
    }
}

fn is_row_major(layout: &Layout) -> bool {
    let plain = Layout::contiguous(layout.dtype, &layout.shape);
    (0..plain.shape.len()).all(|at| plain.shape[at] == 1 || layout.strides[at] == plain.strides[at])
}

fn nested(items: &[String], shape: &[u64]) -> String {
    let Some((&size, inner)) = shape.split_first() else { return items[0].clone() };
    format!("[{}]", items.chunks(items.len() / size as usize).map(|part| nested(part, inner)).join(", "))
}

#[derive(Default)]
pub struct Source {
    body: String,
    /// The variable that holds each storage, and the view of it that the variable is.
    variables: FxHashMap<EventId, (String, Layout)>,
    taken: FxHashMap<String, u32>,
    latest_place: String,
}

impl Source {
    pub fn line(&mut self, line: &str) {
        _ = writeln!(self.body, "{line}");
    }

    fn fresh(&mut self, wish: &str) -> String {
        const RESERVED: &str = "self input tensors torch aten device nan inf base64 unpack laid_out lambda from in is if else for \
            and or not def del as with try pass class global import return raise while assert yield None True False \
            async await break continue elif except finally nonlocal complex print";
        let wish = wish.trim_matches('_').trim_end_matches(|letter: char| letter.is_ascii_digit());
        let wish = checked(wish).ok().filter(|wish| !RESERVED.split(' ').any(|word| word == *wish)).unwrap_or("x");
        let count = self.taken.entry(wish.to_owned()).or_default();
        *count += 1;
        if *count == 1 { wish.to_owned() } else { format!("{wish}{count}") }
    }

    pub fn literal(values: &Array) -> String {
        let Layout { dtype, shape, .. } = &values.layout;
        let (count, kind) = (values.layout.numel(), format!("dtype={}, device=device", dtype_name(*dtype)));
        let at = |flat| values.view().and_then(|view| view.get(flat)).unwrap_or_default();
        let peak = || if values.is_filled() { at(0).abs() } else { values.stats().peak() };
        let is_exact = !dtype.is_complex() && (dtype.is_float() || peak() < 2f64.powi(53));
        if count == 0 || (values.is_filled() && is_exact) {
            return format!("torch.full({shape:?}, {}, {kind})", element(at(0), *dtype));
        } else if count <= MOST_SPELT_OUT && is_exact {
            let items: Vec<_> = (0..count).map(|flat| element(at(flat), *dtype)).collect();
            return format!("torch.tensor({}, {kind})", nested(&items, shape));
        }
        // One long line, so that the ops stay in sight.
        let unpack = |shape: &[u64], bytes: Vec<u8>| {
            let text = base64::engine::general_purpose::STANDARD.encode(bytes);
            format!("unpack({}, {shape:?}, \"{text}\")", dtype_name(*dtype))
        };
        // PyTorch refuses to copy into strides of 0, as `laid_out` would.
        if values.is_filled() {
            return format!("{}.expand({shape:?}).contiguous()", unpack(&[], values.first_bytes()));
        }
        let text = unpack(shape.as_slice(), values.view().map(|view| view.to_contiguous()).unwrap_or_default());
        if is_row_major(&values.layout) { text } else { format!("laid_out({text}, {:?})", values.layout.strides) }
    }

    /// The expression for a tensor whose storage has a variable.
    fn viewed(&self, tensor: &Tensor) -> Option<String> {
        let ((name, whole), Layout { shape, strides, offset, .. }) =
            (self.variables.get(&tensor.storage)?, &tensor.layout);
        let is_whole = is_row_major(whole) && whole.numel() == tensor.layout.numel();
        Some(match () {
            _ if *whole == tensor.layout => name.clone(),
            _ if is_whole && is_row_major(&tensor.layout) && whole.shape == *shape => name.clone(),
            _ if is_whole && is_row_major(&tensor.layout) => format!("{name}.reshape({shape:?})"),
            _ if is_whole && shape.len() == 2 && tensor.layout.is_dense() => {
                format!("{name}.reshape({}, {}).T", shape[1], shape[0])
            }
            _ => format!("laid_out({name}, {:?}).as_strided({shape:?}, {strides:?}, {offset})", whole.strides),
        })
    }

    fn argument(&self, node: &Node, name: &str, argument: &Argument) -> Result<String, Error> {
        let all = |items: &[Argument]| {
            items.iter().map(|item| self.argument(node, name, item)).collect::<Result<Vec<_>, _>>()
        };
        Ok(match argument {
            Argument::None | Argument::Generator => "None".to_owned(),
            Argument::Bool(flag) => element(f64::from(*flag), DType::Bool),
            Argument::Int(number) => number.to_string(),
            Argument::Float(number) => float(*number),
            Argument::Complex(real, imaginary) => format!("complex({}, {})", float(*real), float(*imaginary)),
            Argument::Text(text) if TEXT_PARAMETERS.contains(&name) => quoted(text),
            Argument::Constant(constant) => format!("torch.{}", checked(constant)?),
            Argument::Device(_) => "device".to_owned(),
            Argument::Tensor(input) => self.viewed(&node.inputs[*input].tensor).unwrap_or_default(),
            Argument::List(items) => format!("[{}]", all(items)?.join(", ")),
            _ => return unanswerable(format!("a script cannot give {} its argument {name:?}", node.def().name)),
        })
    }

    /// A comment with the line that ran an op: a library's if it has one, unless that is PyTorch itself.
    fn place(&mut self, node: &Node) {
        let frame = node.rank.names.site_frames(node.site).find(|frame| !is_torch(frame));
        let (place, phase) = (Place::at(node.rank, node.id, frame), node.phase());
        let phase = if phase == Phase::Forward { String::new() } else { format!(", {}", phase.name()) };
        let text = format!("{}{phase}: {}", place.short_line(), place.source.as_deref().unwrap_or_default().trim());
        if text != self.latest_place {
            self.line(&format!("\n{}", comment(&text)));
            self.latest_place = text;
        }
    }

    /// Writes an op, after the inputs that have no variable yet. Returns the variables of its outputs.
    pub fn call(&mut self, node: &Node, leaf: impl Fn(&Tensor) -> String) -> Result<Vec<String>, Error> {
        let Some((name, overload)) = aten::packet_and_overload(&node.def().name) else {
            return unanswerable(format!(
                "{} is no op of PyTorch's own, so a script cannot stand alone",
                node.def().name
            ));
        };
        self.place(node);
        for (index, input) in node.inputs.iter().enumerate() {
            if !self.variables.contains_key(&input.tensor.storage) {
                let variable = self.fresh(&node.parameter_of(index).unwrap_or_default());
                let label = node.label(&input.tensor).map(|label| comment(&crate::describe::label_text(label)));
                self.line(&format!(
                    "{variable} = {}{}",
                    leaf(&input.tensor),
                    label.map(|it| format!("  {it}")).unwrap_or_default()
                ));
                self.variables.insert(input.tensor.storage, (variable, input.tensor.layout.clone()));
            }
        }
        let is_keyword = |token: &&_| matches!(token, gradtape_recorder::format::Arg::Keyword(_));
        let named = node.named_arguments();
        let positional = named.len().saturating_sub(node.args.iter().filter(is_keyword).count());
        // The trace names the parameters, so text goes by keyword, where PyTorch holds that name to the real schema.
        let positional = named.iter().take(positional).take_while(|(_, argument)| !has_text(argument)).count();
        let mut arguments = Vec::new();
        for (index, (name, argument)) in named.iter().enumerate() {
            let value = self.argument(node, name, argument)?;
            arguments.push(if index < positional { value } else { format!("{}={value}", checked(name)?) });
        }
        let function = match checked(overload)? {
            // The one overload whose name is a keyword of Python's.
            "from" => format!("getattr(aten.{}, \"from\")", checked(name)?),
            overload => format!("aten.{}.{overload}", checked(name)?),
        };
        let call = format!("{function}({})", arguments.join(", "));
        let fresh: Vec<_> =
            node.outputs.iter().filter(|output| matches!(output.effect, Effect::New | Effect::Unset)).collect();
        let names: Vec<_> = fresh.iter().map(|_| self.fresh(node.base_name())).collect();
        self.line(&match &names[..] {
            [] => call,
            [name]
                if fresh[0].list_index.is_none() && !node.def().parameters.iter().any(|name| name == "output_mask") =>
            {
                format!("{name} = {call}")
            }
            _ => format!("[{}] = tensors({call})", names.join(", ")),
        });
        for (name, output) in names.into_iter().zip(fresh) {
            self.variables.insert(output.tensor.storage, (name, output.tensor.layout.clone()));
        }
        Ok(node.outputs.iter().map(|output| self.viewed(&output.tensor).unwrap_or_default()).collect())
    }

    /// Stands in for an op that writes to a tensor along with many others, or through another view.
    pub fn overwrite(&mut self, node: &Node, tensor: &Tensor) {
        self.place(node);
        self.line(&comment(&format!("In place of {}", node.def().name)));
        self.line(&format!("{}.detach().add_(1)", self.viewed(tensor).unwrap_or_default()));
    }

    /// The script, with the definitions that its body uses.
    pub fn finish(self, heading: &[String], device: &str) -> String {
        const TENSORS: &str = "def tensors(results):
    return [results] if torch.is_tensor(results) else [result for result in results if result is not None]
";
        let code = self.body.lines().filter(|line| !line.starts_with('#')).join("\n");
        let uses = |word: &str| code.split(|letter: char| !letter.is_alphanumeric() && letter != '_').contains(&word);
        let mut heading = heading.iter().flat_map(|text| textwrap::wrap(text, LINE_LETTERS)).map(|line| comment(&line));
        let constants = ["inf", "nan"].into_iter().filter(|name| uses(name)).join(", ");
        let mut text = format!("{}\n# {STAMP}\n\n", heading.join("\n"));
        text += if uses("unpack") { "import base64\n" } else { "" };
        text += &if constants.is_empty() { String::new() } else { format!("from math import {constants}\n") };
        text += if uses("unpack") || !constants.is_empty() { "\nimport torch\n\n" } else { "import torch\n\n" };
        text += if uses("aten") { "aten = torch.ops.aten\n" } else { "" };
        text += match device.starts_with("cuda") {
            true => "device = \"cuda\" if torch.cuda.is_available() else \"cpu\"\n",
            false => "device = \"cpu\"\n",
        };
        let helpers = [("unpack", UNPACK), ("laid_out", LAID_OUT), ("tensors", TENSORS)];
        let helpers =
            helpers.into_iter().filter(|(name, _)| uses(name)).map(|(_, text)| format!("\n\n{text}")).join("");
        format!("{text}{helpers}{}{}", if helpers.is_empty() { "" } else { "\n" }, self.body)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_variable_hides_nothing_that_the_script_needs() {
        let mut source = Source::default();
        let names = ["tensors1", "complex", "await", "a b", "mat1", "mat2"].map(|wish| source.fresh(wish));
        assert_eq!(names, ["x", "x2", "x3", "x4", "mat", "mat2"]);
    }

    #[test]
    fn a_filled_tensor_is_written_as_one_element() {
        let literal = |dtype| Source::literal(&Array::filled(dtype, &[1 << 40], 0.0));
        assert_eq!(literal(DType::I64), "torch.full([1099511627776], 0, dtype=torch.int64, device=device)");
        assert!(literal(DType::C64).ends_with(r#", [], "AAAAAAAAAAA=").expand([1099511627776]).contiguous()"#));
    }
}
