//! Recording one op: what happens before it runs, and after.

use crate::context::{Context, Link};
use crate::device::Locked;
use crate::dispatch::{Args, Op, Value};
use crate::{DType, Device, Result};
use gradtape_recorder::format::{Arg, OpDef, Phase};
use gradtape_recorder::record::{Call, Produced, Recording, Running};
use std::panic::Location;

/// A seed and a draw, both little-endian.
pub const GENERATOR_BYTES: usize = 16;

/// Arguments name dtypes as PyTorch does.
pub const DTYPE_NAMES: [(DType, &str); 18] = [
    (DType::F32, "float32"),
    (DType::F16, "float16"),
    (DType::BF16, "bfloat16"),
    (DType::F64, "float64"),
    (DType::I64, "int64"),
    (DType::I32, "int32"),
    (DType::I16, "int16"),
    (DType::I8, "int8"),
    (DType::U8, "uint8"),
    (DType::Bool, "bool"),
    (DType::F8E4M3Fn, "float8_e4m3fn"),
    (DType::F8E4M3Fnuz, "float8_e4m3fnuz"),
    (DType::F8E5M2, "float8_e5m2"),
    (DType::F8E5M2Fnuz, "float8_e5m2fnuz"),
    (DType::F8E8M0Fnu, "float8_e8m0fnu"),
    (DType::C32, "complex32"),
    (DType::C64, "complex64"),
    (DType::C128, "complex128"),
];

fn definition(op: &Op) -> OpDef {
    let parameters = op.parameters.iter().map(|parameter| parameter.name.to_owned()).collect();
    OpDef {
        name: op.name().to_owned(),
        lowered: None,
        parameters,
        pointwise: op.is_pointwise,
        random: op.is_random,
        graph: None,
    }
}

fn push_tokens(recording: &mut Recording, value: &Value, tokens: &mut Vec<Arg>) {
    tokens.push(match value {
        Value::None | Value::Unsaved(_) => Arg::None,
        Value::Bool(flag) => Arg::Bool(*flag),
        Value::Int(number) => Arg::Int(*number),
        Value::Float(number) => Arg::Float(*number),
        Value::Complex(re, im) => Arg::Complex(*re, *im),
        Value::Text(text) => Arg::Text(recording.text(text)),
        Value::DType(dtype) => {
            let name = DTYPE_NAMES.iter().find(|(known, _)| known == dtype).map_or(dtype.name(), |(_, name)| name);
            Arg::Constant(recording.text(name))
        }
        Value::Tensor(_) => Arg::Tensor,
        Value::List(items) => Arg::List(items.len() as u32),
    });
    if let Value::List(items) = value {
        items.iter().for_each(|item| push_tokens(recording, item, tokens));
    }
}

/// The place of a tensor in its list, for an op that treats the tensors of its lists one by one.
fn list_index(args: &Args, value: &Value, index: usize) -> Option<u32> {
    (matches!(value, Value::List(_)) && args.op.is_per_tensor).then_some(index as u32)
}

impl Locked<'_> {
    /// As PyTorch does, it leaves out keywords and trailing arguments that have their defaults.
    fn add_arguments(&mut self, call: &mut Call, args: &Args) {
        let pairs = || args.op.parameters.iter().zip(&args.values);
        let is_default = |at: usize| args.op.parameters[at].default.iter().any(|usual| usual.is_same(&args.values[at]));
        let last_given = (0..args.values.len()).rfind(|&at| !args.op.parameters[at].is_keyword && !is_default(at));
        for (at, (parameter, value)) in pairs().enumerate() {
            let recording = self.recording();
            if parameter.is_keyword && !is_default(at) {
                call.op.args.push(Arg::Keyword(recording.text(parameter.name)));
            } else if Some(at) > last_given {
                continue;
            }
            push_tokens(recording, value, &mut call.op.args);
            for (index, tensor) in value.tensors().enumerate() {
                let operand = self.operand(tensor);
                call.add_input(operand, args.op.access(at, args), list_index(args, value, index));
            }
        }
    }

    fn add_results(&mut self, running: &mut Running, args: &Args, result: &Value) {
        let mut add = |tensor, produced, list_index| {
            running.add_output(self.operand(tensor), produced, list_index);
        };
        for tensor in result.tensors().filter(|_| !args.op.is_in_place) {
            add(tensor, if args.op.is_view { Produced::View } else { Produced::Result }, None);
        }
        for (_, value) in args.values.iter().enumerate().filter(|&(at, _)| args.op.access(at, args).writes()) {
            value
                .tensors()
                .enumerate()
                .for_each(|(index, tensor)| add(tensor, Produced::Written, list_index(args, value, index)));
        }
        running.result = match *result {
            Value::Float(number) => Some(Arg::Float(number)),
            Value::Int(number) => Some(Arg::Int(number)),
            Value::Bool(flag) => Some(Arg::Bool(flag)),
            _ => None,
        };
    }
}

impl Device {
    #[track_caller]
    pub(crate) fn before_op(&self, args: &Args, context: &Context, grows_graph: bool) -> Option<Running> {
        let line = Location::caller();
        self.record(|locked| {
            let site = locked.site(std::ptr::from_ref(args.op).addr(), || definition(args.op), context, line);
            let mut call = locked.recording().new_call(site);
            (call.op.grad, call.op.node) = (context.grad, grows_graph);
            call.grows_graph = grows_graph && context.phase == Phase::Forward;
            call.forward = context.node.and_then(|(_, link)| link).map(|(op, _)| op);
            if args.op.is_random {
                call.generator.extend([args.generator.seed, args.generator.draw].map(u64::to_le_bytes).as_flattened());
            }
            locked.add_arguments(&mut call, args);
            locked.op_begins(call)
        })
    }

    pub(crate) fn after_op(&self, mut running: Running, args: &Args, result: &Result<Value>) -> Option<Link> {
        self.record(|locked| {
            if let Ok(result) = result {
                locked.add_results(&mut running, args, result);
            }
            locked.op_ends(running, result.as_ref().err())
        })
    }

    pub(crate) fn latest_op(&self) -> Option<Link> {
        self.record(|locked| locked.latest_op())?
    }
}
