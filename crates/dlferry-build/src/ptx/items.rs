//! Cuts PTX into functions and variables. It refuses all that it does not expect, since a pass that guessed
//! could give a kernel that computes something else.

use super::instructions;
use crate::Result;

/// What a statement in a function can start with. An approximate instruction is refused as well.
const KNOWN: &str = ".local .param .pragma .reg abs add addc and atom bfe bfi bra brev brx call clz cnot \
    copysign cvt cvta div exit fence fma isspacep ld mad madc max membar min mov mul neg not or popc prmt rcp red \
    rem ret sad selp set setp shf shl shr sqrt st sub subc szext testp trap xor";

#[derive(PartialEq)]
pub enum Kind {
    Variable,
    Declaration,
    /// The declaration of a function that the text does not define.
    External,
    Definition,
}

pub struct Item {
    pub kind: Kind,
    pub name: String,
    /// With an instruction in the place of each call that stands for one.
    pub text: String,
    /// The functions that it calls by name.
    pub callees: Vec<String>,
}

impl Item {
    /// A function's text up to its body.
    pub fn head(&self) -> &str {
        self.text.find("\n{\n").map_or(&self.text, |end| &self.text[..=end])
    }
}

pub fn unexpected(what: &str) -> Box<dyn std::error::Error> {
    format!(
        "the compiler has written PTX that dlferry-build does not expect: {what}\n\
         Update dlferry, or use an earlier release of Rust. DLFERRY_GPU=off builds for the CPU alone."
    )
    .into()
}

/// The names and numbers in a text.
pub fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|it: char| !(it.is_ascii_alphanumeric() || "_$%.".contains(it)))
        .filter(|it| !it.is_empty())
}

/// The header and the items.
pub fn parse(text: &str) -> Result<(String, Vec<Item>)> {
    let bare = |line: &str| {
        line.split("//").next().unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ")
    };
    let mut lines = text.lines().map(bare).filter(|line| !line.is_empty());
    let mut header = String::new();
    for start in [".version ", ".target sm_", ".address_size 64"] {
        let line = lines.next().unwrap_or_default();
        if !line.starts_with(start) {
            return Err(unexpected(&line));
        }
        header += &(line + "\n");
    }
    let mut items = Vec::new();
    while let Some(line) = lines.next() {
        let is_external = line.starts_with(".extern ");
        let rest = [".visible ", ".weak ", ".extern "]
            .iter()
            .find_map(|it| line.strip_prefix(it))
            .unwrap_or(&line);
        // The name is the last word before any parameters, size or value.
        let name =
            |text: &str| words(text).last().map(str::to_owned).ok_or_else(|| unexpected(&line));
        items.push(if rest.starts_with(".func ") {
            let kind = if is_external { Kind::External } else { Kind::Declaration };
            function(
                Item { kind, name: name(&line)?, text: String::new(), callees: Vec::new() },
                line,
                &mut lines,
            )?
        } else if (rest.starts_with(".global ") || rest.starts_with(".const "))
            && line.ends_with(';')
            && !is_external
        {
            let name = name(line.split(['[', '=']).next().unwrap_or_default())?;
            Item { kind: Kind::Variable, name, text: line + "\n", callees: Vec::new() }
        } else {
            return Err(unexpected(&line));
        });
    }
    Ok((header, items))
}

/// Reads a function from its `first` line on.
fn function(
    mut item: Item,
    first: String,
    lines: &mut impl Iterator<Item = String>,
) -> Result<Item> {
    let name = item.name.clone();
    let mut next = || lines.next().ok_or_else(|| unexpected(&format!("the end of {name}")));
    let mut line = first;
    while line != "{" {
        item.text += &format!("{line}\n");
        if line.ends_with(';') {
            return Ok(item);
        }
        line = next()?;
    }
    item.kind = Kind::Definition;
    item.text += "{\n";
    // The statements of the inner scope that is open. A call has one, for its parameters.
    let mut scope = None;
    loop {
        let mut statement = next()?;
        // A scope can also stand on one line, as a statement with a register of its own.
        while !(statement.ends_with([';', ':'])
            || statement.ends_with("; }")
            || statement == "{"
            || statement == "}")
        {
            statement = format!("{statement} {}", next()?);
        }
        match (&*statement, &mut scope) {
            ("{", None) => scope = Some(Vec::new()),
            ("}", None) => break,
            ("}", Some(statements)) => {
                item.text += &closed(&std::mem::take(statements), &mut item.callees)?;
                scope = None;
            }
            (_, Some(statements)) => statements.push(checked(statement)?),
            (_, None)
                if statement.contains("call") && instructions::callee(&statement).is_some() =>
            {
                return Err(unexpected(&statement));
            }
            (_, None) => item.text += &(checked(statement)? + "\n"),
        }
    }
    item.text += "}\n";
    Ok(item)
}

/// The text of an inner scope.
fn closed(statements: &[String], callees: &mut Vec<String>) -> Result<String> {
    if let Some(callee) = statements.iter().find_map(|it| instructions::callee(it)) {
        if callee.starts_with(instructions::PREFIX) && callee != instructions::LEAVE_OUT {
            return instructions::inline(callee, statements);
        }
        callees.push(callee.to_owned());
    }
    Ok(format!("{{\n{}\n}}\n", statements.join("\n")))
}

fn checked(text: String) -> Result<String> {
    let mut statements = text
        .split(';')
        .map(|it| it.trim_start_matches(['{', '}', ' ']))
        .filter(|it| !it.is_empty());
    if statements.all(is_known) { Ok(text) } else { Err(unexpected(&text)) }
}

fn is_known(statement: &str) -> bool {
    let is_guarded = statement.starts_with('@');
    let mut parts = statement.split(' ').skip(usize::from(is_guarded));
    let operation = parts.next().unwrap_or_default();
    let is_label = operation.ends_with(':') || parts.next() == Some(":");
    let name = if operation.starts_with('.') {
        operation
    } else {
        operation.split('.').next().unwrap_or_default()
    };
    let is_approximate = [".approx", ".full", ".ftz"].iter().any(|it| operation.contains(it));
    is_label || KNOWN.split(' ').any(|it| it == name) && !is_approximate
}
