//! PTX text as functions and statements, with no meaning given to opcodes yet.

use crate::memory::Space;

pub type Result<T> = std::result::Result<T, String>;

pub enum Operand<'a> {
    Name(&'a str),
    Number(u64),
    Address(&'a str, i32),
    /// A vector, or the arguments or results of a call.
    List(Vec<Operand<'a>>),
}

pub struct Variable<'a> {
    pub space: Space,
    pub name: &'a str,
    pub alignment: usize,
    pub bytes: usize,
    pub contents: Vec<u8>,
}

pub struct Operation<'a> {
    /// A predicate, and the value that it must have.
    pub guard: Option<(&'a str, bool)>,
    pub opcode: &'a str,
    pub operands: Vec<Operand<'a>>,
}

pub enum Statement<'a> {
    Label(&'a str),
    Operation(Operation<'a>),
}

#[derive(Default)]
pub struct Function<'a> {
    pub name: &'a str,
    pub is_kernel: bool,
    pub results: Vec<&'a str>,
    /// With their sizes in bytes.
    pub parameters: Vec<(&'a str, usize)>,
    pub most_threads: Option<u32>,
    /// Single registers, the stems of numbered ones, and the parameters of calls.
    pub registers: Vec<&'a str>,
    pub variables: Vec<Variable<'a>>,
    /// With their line numbers.
    pub body: Vec<(u32, Statement<'a>)>,
}

#[derive(Default)]
pub struct Module<'a> {
    pub variables: Vec<Variable<'a>>,
    pub functions: Vec<Function<'a>>,
}

pub fn bits_of_type(name: &str) -> Result<u32> {
    match name {
        "b8" | "u8" | "s8" => Ok(8),
        "b16" | "u16" | "s16" => Ok(16),
        "b32" | "u32" | "s32" | "f32" => Ok(32),
        "b64" | "u64" | "s64" | "f64" => Ok(64),
        _ => Err(format!("unknown type {name}")),
    }
}

fn number(word: &str) -> Option<u64> {
    match word.split_at_checked(2) {
        Some(("0f" | "0d" | "0x", digits)) => u64::from_str_radix(digits, 16).ok(),
        _ => word.parse().ok().or_else(|| word.parse().ok().map(i64::cast_unsigned)),
    }
}

struct Tokens<'a> {
    rest: &'a str,
    line: u32,
}

impl<'a> Tokens<'a> {
    /// A word or one other character, and nothing at the end of the text.
    fn peek(&mut self) -> &'a str {
        loop {
            match self.rest.as_bytes() {
                [b'/', b'/', ..] => self.rest = &self.rest[self.rest.find('\n').unwrap_or(self.rest.len())..],
                [blank, ..] if blank.is_ascii_whitespace() => {
                    self.line += u32::from(*blank == b'\n');
                    self.rest = &self.rest[1..];
                }
                _ => break,
            }
        }
        let is_in_word = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | b'%' | b'.' | b'-');
        &self.rest[..self.rest.ceil_char_boundary(self.rest.bytes().take_while(is_in_word).count().max(1))]
    }

    fn next(&mut self) -> Result<&'a str> {
        let token = self.peek();
        self.rest = &self.rest[token.len()..];
        if token.is_empty() { Err("the text ends too soon".to_owned()) } else { Ok(token) }
    }

    fn accept(&mut self, token: &str) -> bool {
        self.peek() == token && self.next().is_ok()
    }

    fn expect(&mut self, token: &str) -> Result<()> {
        if self.accept(token) { Ok(()) } else { Err(format!("expected {token}, found {}", self.peek())) }
    }

    fn number(&mut self) -> Result<u64> {
        let word = self.next()?;
        number(word).ok_or_else(|| format!("expected a number, found {word}"))
    }

    fn list<T>(&mut self, end: &str, item: impl Fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.accept(end) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn operand(&mut self) -> Result<Operand<'a>> {
        Ok(match self.next()? {
            "{" => Operand::List(self.list("}", Self::operand)?),
            "(" => Operand::List(self.list(")", Self::operand)?),
            "[" => {
                let (base, offset) = (self.next()?, if self.accept("+") { self.number()? } else { 0 });
                self.expect("]")?;
                Operand::Address(base, offset.cast_signed().try_into().map_err(|_| "the offset is too large")?)
            }
            word => number(word).map_or(Operand::Name(word), Operand::Number),
        })
    }

    fn typed_name(&mut self) -> Result<(&'a str, usize)> {
        let bits = bits_of_type(self.next()?.trim_start_matches('.'))?;
        Ok((self.next()?, bits as usize / 8))
    }

    fn parameters(&mut self) -> Result<Vec<(&'a str, usize)>> {
        if !self.accept("(") {
            return Ok(Vec::new());
        }
        self.list(")", |tokens| {
            tokens.expect(".param")?;
            tokens.declared(Space::Const).map(|variable| (variable.name, variable.bytes))
        })
    }

    fn variable(&mut self, space: Space) -> Result<Variable<'a>> {
        let variable = self.declared(space)?;
        self.expect(";").map(|()| variable)
    }

    fn declared(&mut self, space: Space) -> Result<Variable<'a>> {
        let alignment = if self.accept(".align") { self.number()? as usize } else { 1 };
        let (name, size) = self.typed_name()?;
        let (mut bytes, mut contents) = (size, Vec::new());
        if self.accept("[") {
            bytes *= self.number()? as usize;
            self.expect("]")?;
        }
        if self.accept("=") {
            self.expect("{")?;
            self.list("}", Self::number)?.iter().for_each(|value| contents.extend(&value.to_le_bytes()[..size]));
        }
        Ok(Variable { space, name, alignment: alignment.max(size), bytes, contents })
    }

    fn skip_statement(&mut self) -> Result<()> {
        while self.next()? != ";" {}
        Ok(())
    }

    fn statement(&mut self, first: &'a str) -> Result<Statement<'a>> {
        if self.accept(":") {
            return Ok(Statement::Label(first));
        }
        let (mut guard, mut opcode) = (None, first);
        if first == "@" {
            let wanted = !self.accept("!");
            (guard, opcode) = (Some((self.next()?, wanted)), self.next()?);
        }
        Ok(Statement::Operation(Operation { guard, opcode, operands: self.list(";", Self::operand)? }))
    }

    fn function(&mut self, is_kernel: bool) -> Result<Function<'a>> {
        let results = self.parameters()?.iter().map(|result| result.0).collect();
        let (name, parameters) = (self.next()?, self.parameters()?);
        let mut function = Function { name, is_kernel, results, parameters, ..Function::default() };
        if self.accept(".maxntid") {
            function.most_threads = Some(self.number()? as u32);
        }
        // The rest of the heading only guides the assembler.
        while self.next()? != "{" {}
        let mut depth = 1;
        while depth > 0 {
            match self.next()? {
                "{" => depth += 1,
                "}" => depth -= 1,
                ".pragma" => self.skip_statement()?,
                ".reg" => {
                    self.next()?;
                    function.registers.push(self.next()?);
                    self.skip_statement()?;
                }
                ".param" => {
                    function.registers.push(self.typed_name()?.0);
                    self.expect(";")?;
                }
                ".local" => function.variables.push(self.variable(Space::Local)?),
                ".shared" => function.variables.push(self.variable(Space::Shared)?),
                first => function.body.push((self.line, self.statement(first)?)),
            }
        }
        Ok(function)
    }

    fn module(&mut self) -> Result<Module<'a>> {
        let mut module = Module::default();
        while !self.peek().is_empty() {
            match self.next()? {
                ".version" | ".target" => drop(self.next()?),
                ".address_size" => self.expect("64")?,
                ".visible" => {}
                ".const" => module.variables.push(self.variable(Space::Const)?),
                ".shared" => module.variables.push(self.variable(Space::Shared)?),
                kind @ (".entry" | ".func") => module.functions.push(self.function(kind == ".entry")?),
                other => return Err(format!("unknown directive {other}")),
            }
        }
        Ok(module)
    }
}

pub fn parse(text: &str) -> Result<Module<'_>> {
    let mut tokens = Tokens { rest: text, line: 1 };
    tokens.module().map_err(|error| format!("line {}: {error}", tokens.line))
}
