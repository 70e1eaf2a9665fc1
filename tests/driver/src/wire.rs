//! Values as JSON. A float goes as its bits, and a tensor's bytes as hexadecimal text.

use gradtape_engine::raw::{self, Value};
use gradtape_engine::{Device, Error, ErrorKind, Result, Tensor};
use serde_json::{Value as Json, json};

pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

pub fn encode(value: &Value) -> Result<Json> {
    Ok(match value {
        Value::None | Value::Unsaved(_) => Json::Null,
        Value::Bool(flag) => json!(flag),
        Value::Int(number) => json!(number),
        Value::Float(number) => json!({"float": number.to_bits()}),
        Value::Complex(re, im) => json!({"float": re.to_bits(), "imaginary": im.to_bits()}),
        Value::Text(text) => json!(text),
        Value::DType(dtype) => json!({"dtype": dtype.name()}),
        Value::List(items) => items.iter().map(encode).collect::<Result<_>>()?,
        Value::Tensor(tensor) => {
            let digits = raw::read(tensor)?.into_iter().flat_map(|byte| [byte >> 4, byte & 15]);
            let bytes: String = digits.filter_map(|digit| char::from_digit(digit.into(), 16)).collect();
            json!({"dtype": tensor.dtype().name(), "shape": tensor.shape(), "bytes": bytes})
        }
    })
}

/// A call's arguments, by name.
pub struct Arguments<'a>(pub Vec<(&'a str, Value)>);

impl Arguments<'_> {
    pub fn value(&self, name: &str) -> &Value {
        self.0.iter().find(|(known, _)| *known == name).map_or(&Value::None, |(_, value)| value)
    }

    pub fn optional(&self, name: &str) -> Option<&Tensor> {
        self.value(name).as_tensor()
    }

    pub fn tensor(&self, name: &str) -> Result<&Tensor> {
        self.optional(name).ok_or_else(|| invalid(format!("{name} is no tensor")))
    }

    pub fn int(&self, name: &str, usual: i64) -> i64 {
        if let Value::Int(number) = *self.value(name) { number } else { usual }
    }

    pub fn float(&self, name: &str) -> Option<f64> {
        if let Value::Float(number) = *self.value(name) { Some(number) } else { None }
    }

    pub fn flag(&self, name: &str) -> bool {
        matches!(self.value(name), Value::Bool(true))
    }

    pub fn text(&self, name: &str) -> &str {
        if let Value::Text(text) = self.value(name) { text } else { "" }
    }
}

/// Makes values, and remembers the tensors that the request marks.
pub struct Reader<'a> {
    device: &'a Device,
    pub leaves: Vec<Tensor>,
    pub written: Vec<Tensor>,
}

impl<'a> Reader<'a> {
    pub fn new(device: &'a Device) -> Reader<'a> {
        Reader { device, leaves: Vec::new(), written: Vec::new() }
    }

    /// From a list of pairs.
    pub fn arguments<'j>(&mut self, json: &'j Json) -> Result<Arguments<'j>> {
        let pairs = json.as_array().into_iter().flatten();
        let named = pairs.map(|pair| Ok((pair[0].as_str().unwrap_or_default(), self.value(&pair[1])?)));
        named.collect::<Result<_>>().map(Arguments)
    }

    pub fn value(&mut self, json: &Json) -> Result<Value> {
        Ok(match json {
            Json::Null => Value::None,
            Json::Bool(flag) => Value::Bool(*flag),
            Json::Number(number) => number.as_i64().into(),
            Json::String(text) => Value::Text(text.clone()),
            Json::Array(items) => Value::List(items.iter().map(|item| self.value(item)).collect::<Result<_>>()?),
            Json::Object(_) if json["bytes"].is_string() => self.tensor(json)?.into(),
            Json::Object(_) if json["dtype"].is_string() => json["dtype"].as_str().and_then(raw::dtype).into(),
            Json::Object(_) => match ["float", "imaginary"].map(|key| json[key].as_u64().map(f64::from_bits)) {
                [Some(re), Some(im)] => Value::Complex(re, im),
                [real, _] => real.into(),
            },
        })
    }

    fn tensor(&mut self, json: &Json) -> Result<Tensor> {
        let mut tensor = self.stored(json)?;
        if json["leaf"] == true {
            tensor = self.leaves.push_mut(tensor.requiring_grad()?).clone();
        }
        if json["written"] == true {
            // A leaf cannot be written, so a copy with the same layout is.
            let target = self.stored(json)?;
            if tensor.requires_grad() {
                target.copy_(&tensor)?;
            }
            tensor = self.written.push_mut(target).clone();
        }
        Ok(tensor)
    }

    fn stored(&self, json: &Json) -> Result<Tensor> {
        let digits = json["bytes"].as_str().unwrap_or_default().as_bytes().chunks(2);
        let bytes: Vec<u8> =
            digits.filter_map(|pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok()).collect();
        let storage = Tensor::from_slice(&bytes, &[-1], self.device)?;
        let sizes = |key: &str| json[key].as_array().into_iter().flatten().filter_map(Json::as_u64).collect();
        let mut layout = raw::layout(&storage).clone();
        layout.dtype = json["dtype"].as_str().and_then(raw::dtype).ok_or_else(|| invalid("unknown dtype"))?;
        (layout.shape, layout.strides) = (sizes("shape"), sizes("strides"));
        layout.offset = json["offset"].as_u64().unwrap_or(0);
        raw::view(&storage, &layout)
    }
}
