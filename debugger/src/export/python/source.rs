//! Python text for recorded ops. A trace's own text only ever becomes a comment, a quoted string or a checked name.

use super::dialect::{Dialect, filled, spelling};
use crate::node::is_torch;
use crate::report::Array;
use crate::{Error, Framework, Node, Place, STAMP, unanswerable};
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

fn long_name(dtype: DType) -> String {
    let name = dtype.name();
    match name.find(|letter: char| letter.is_ascii_digit()).map(|at| name.split_at(at)) {
        Some(("f", bits)) if bits.starts_with("8e") => format!("float8_{}", &bits[1..]),
        Some(("f", bits)) => format!("float{bits}"),
        Some(("bf", bits)) => format!("bfloat{bits}"),
        Some(("i", bits)) => format!("int{bits}"),
        Some(("u", bits)) => format!("uint{bits}"),
        Some(("c", bits)) => format!("complex{bits}"),
        _ => name.to_owned(),
    }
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

pub struct Source {
    framework: Framework,
    pub dialect: &'static Dialect,
    body: String,
    /// The variable that holds each storage, and the view of it that the variable is.
    variables: FxHashMap<EventId, (String, Layout)>,
    taken: FxHashMap<String, u32>,
    latest_place: String,
}

impl Source {
    pub fn new(framework: Framework) -> Source {
        let (body, variables, taken, latest_place) = Default::default();
        Source { framework, dialect: Dialect::of(framework), body, variables, taken, latest_place }
    }

    pub fn line(&mut self, line: &str) {
        _ = writeln!(self.body, "{line}");
    }

    fn fresh(&mut self, wish: &str) -> String {
        const RESERVED: &str = "self input tensors torch aten device nan inf base64 unpack laid_out lambda from in is if else for \
            and or not def del as with try pass class global import return raise while assert yield None True False \
            async await break continue elif except finally nonlocal complex print jax jnp tf np strided tuple \
            pad_widths padded convolved it list zip range slice min max len";
        let wish = wish.trim_matches('_').trim_end_matches(|letter: char| letter.is_ascii_digit());
        let wish = checked(wish).ok().filter(|wish| !RESERVED.split(' ').any(|word| word == *wish)).unwrap_or("x");
        let count = self.taken.entry(wish.to_owned()).or_default();
        *count += 1;
        if *count == 1 { wish.to_owned() } else { format!("{wish}{count}") }
    }

    /// By a template that takes a shape and a dtype.
    pub fn shaped(dialect: &Dialect, template: &str, Layout { dtype, shape, .. }: &Layout) -> String {
        let dtype = format!("{}.{}", dialect.module, long_name(*dtype));
        filled(template, &[("shape", &format!("{shape:?}")), ("dtype", &dtype)])
    }

    pub fn literal(dialect: &Dialect, values: &Array) -> String {
        let Layout { dtype, shape, .. } = &values.layout;
        let count = values.layout.numel();
        let with =
            |template, name, value: &str| Source::shaped(dialect, &filled(template, &[(name, value)]), &values.layout);
        let at = |flat| values.view().and_then(|view| view.get(flat)).unwrap_or_default();
        let peak = || if values.is_filled() { at(0).abs() } else { values.stats().peak() };
        let is_exact = !dtype.is_complex() && (dtype.is_float() || peak() < 2f64.powi(53));
        if count == 0 || (values.is_filled() && is_exact) {
            return with(dialect.full, "value", &element(at(0), *dtype));
        } else if count <= MOST_SPELT_OUT && is_exact {
            let items: Vec<_> = (0..count).map(|flat| element(at(flat), *dtype)).collect();
            return with(dialect.listed, "values", &nested(&items, shape));
        }
        // One long line, so that the ops stay in sight.
        let unpack = |shape: &[u64], bytes: Vec<u8>| {
            let text = base64::engine::general_purpose::STANDARD.encode(bytes);
            format!("unpack({}.{}, {shape:?}, \"{text}\")", dialect.module, long_name(*dtype))
        };
        // PyTorch refuses to copy into strides of 0, as `laid_out` would.
        if values.is_filled() {
            return with(dialect.expanded, "x", &unpack(&[], values.first_bytes()));
        }
        let text = unpack(shape.as_slice(), values.view().map(|view| view.to_contiguous()).unwrap_or_default());
        let strides = format!("{:?}", values.layout.strides);
        if is_row_major(&values.layout) {
            text
        } else {
            filled(dialect.laid_out, &[("x", &text), ("strides", &strides)])
        }
    }

    /// The expression for a tensor whose storage has a variable.
    fn viewed(&self, tensor: &Tensor) -> Option<String> {
        let ((name, whole), Layout { shape, strides, offset, .. }) =
            (self.variables.get(&tensor.storage)?, &tensor.layout);
        let is_whole = is_row_major(whole) && whole.numel() == tensor.layout.numel();
        let reshaped = |shape: &[u64]| filled(self.dialect.reshaped, &[("x", name), ("shape", &format!("{shape:?}"))]);
        Some(match () {
            _ if *whole == tensor.layout => name.clone(),
            _ if is_whole && is_row_major(&tensor.layout) && whole.shape == *shape => name.clone(),
            _ if is_whole && is_row_major(&tensor.layout) => reshaped(shape),
            _ if is_whole && shape.len() == 2 && tensor.layout.is_dense() => {
                filled(self.dialect.transposed, &[("x", &reshaped(&[shape[1], shape[0]]))])
            }
            _ => {
                let [own, shape, strides] = [&whole.strides, shape, strides].map(|dims| format!("{dims:?}"));
                let offset = offset.to_string();
                let values =
                    [("x", name), ("own", &own), ("shape", &shape), ("strides", &strides), ("offset", &offset)];
                filled(self.dialect.strided, &values.map(|(name, value)| (name, value.as_str())))
            }
        })
    }

    fn argument(&self, node: &Node, name: &str, argument: &Argument) -> Result<String, Error> {
        let all = |items: &[Argument]| {
            items.iter().map(|item| self.argument(node, name, item)).collect::<Result<Vec<_>, _>>()
        };
        Ok(match argument {
            Argument::None | Argument::Generator => "None".to_owned(),
            // Pinning changes no value, and needs a GPU.
            Argument::Bool(flag) => element(f64::from(*flag && name != "pin_memory"), DType::Bool),
            Argument::Int(number) => number.to_string(),
            Argument::Float(number) => float(*number),
            Argument::Complex(real, imaginary) => format!("complex({}, {})", float(*real), float(*imaginary)),
            Argument::Text(text) if TEXT_PARAMETERS.contains(&name) => quoted(text),
            Argument::Constant(constant) => format!("{}.{}", self.dialect.module, checked(constant)?),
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

    fn aten_call(&self, node: &Node) -> Result<String, Error> {
        let Some((name, overload)) = aten::packet_and_overload(&node.def().name) else {
            return unanswerable(format!(
                "{} is no op of PyTorch's own, so a script cannot stand alone",
                node.def().name
            ));
        };
        if let ("_pin_memory", Some(pinned)) = (name, node.argument("self")) {
            return Ok(format!("{}.clone()", self.argument(node, "self", &pinned)?));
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
        Ok(format!("{function}({})", arguments.join(", ")))
    }

    fn spelt_call(&self, node: &Node) -> Result<String, Error> {
        let lacking = || unanswerable(format!("a script cannot spell {} for {}", node.def().name, self.framework));
        let template = node.def().lowered.as_deref().and_then(|op| spelling(aten::base_name(op), self.framework));
        let Some(mut text) = template.map(str::to_owned) else { return lacking() };
        for (name, argument) in &node.named_arguments() {
            // Text picks another method than the one that is spelt, as a rounding mode does.
            if has_text(argument) {
                return lacking();
            }
            text = filled(&text, &[(checked(name)?, &self.argument(node, name, argument)?)]);
        }
        if text.contains('{') { lacking() } else { Ok(text) }
    }

    /// Writes an op, after the inputs that have no variable yet. Returns the variables of its outputs.
    pub fn call(&mut self, node: &Node, leaf: impl Fn(&Tensor) -> String) -> Result<Vec<String>, Error> {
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
        let call = match self.framework {
            Framework::Torch | Framework::Engine => self.aten_call(node)?,
            Framework::Jax | Framework::TensorFlow => self.spelt_call(node)?,
        };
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
        let code = self.body.lines().filter(|line| !line.starts_with('#')).join("\n");
        let uses = |word: &str| code.split(|letter: char| !letter.is_alphanumeric() && letter != '_').contains(&word);
        let mut heading = heading.iter().flat_map(|text| textwrap::wrap(text, LINE_LETTERS)).map(|line| comment(&line));
        let constants = ["inf", "nan"].into_iter().filter(|name| uses(name)).join(", ");
        let mut text = format!("{}\n# {STAMP}\n\n", heading.join("\n"));
        text += if uses("unpack") { "import base64\n" } else { "" };
        text += &if constants.is_empty() { String::new() } else { format!("from math import {constants}\n") };
        text += if uses("unpack") || !constants.is_empty() { "\n" } else { "" };
        text += &format!("{}\n\n", self.dialect.imports);
        text += if uses("aten") { "aten = torch.ops.aten\n" } else { "" };
        text += match device.starts_with("cuda") {
            _ if self.framework.replayer() != self.framework => "",
            true => "device = \"cuda\" if torch.cuda.is_available() else \"cpu\"\n",
            false => "device = \"cpu\"\n",
        };
        let helpers =
            self.dialect.helpers.iter().filter(|(name, _)| uses(name)).map(|(_, text)| format!("\n\n{text}")).join("");
        format!("{text}{helpers}{}{}", if helpers.is_empty() { "" } else { "\n" }, self.body)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_variable_hides_nothing_that_the_script_needs() {
        let mut source = Source::new(Framework::Torch);
        let names = ["tensors1", "complex", "await", "a b", "mat1", "mat2"].map(|wish| source.fresh(wish));
        assert_eq!(names, ["x", "x2", "x3", "x4", "mat", "mat2"]);
    }

    #[test]
    fn a_filled_tensor_is_written_as_one_element() {
        let literal = |dtype| Source::literal(Dialect::of(Framework::Torch), &Array::filled(dtype, &[1 << 40], 0.0));
        assert_eq!(literal(DType::I64), "torch.full([1099511627776], 0, dtype=torch.int64, device=device)");
        assert!(literal(DType::C64).ends_with(r#", [], "AAAAAAAAAAA=").expand([1099511627776]).contiguous()"#));
    }
}
