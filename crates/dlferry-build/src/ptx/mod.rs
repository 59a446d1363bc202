//! From the compiler's PTX to a module for each kernel.
//!
//! Stable Rust cannot declare a kernel or name an instruction of a GPU. So a kernel is compiled as a function,
//! and an instruction as a call, and this pass mends both. The driver takes some time for each kernel that it
//! loads, so each gets a module of its own with only what it uses.
//!
//! | Part | Job |
//! |---|---|
//! | `items` | cut the text into functions and variables, and refuse all that is not expected |
//! | `instructions` | put an instruction in the place of a call |

mod instructions;
mod items;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};

use crate::Result;
use items::{Item, Kind, words};

/// The start of every kernel's name.
const KERNEL: &str = "dlferry_kernel_";
/// The only function that the driver supplies.
const ASSERTION: &str = "__assertfail";
/// The line by which dlferry knows that a kernel needs more stack than the driver can work out.
const RECURSIVE: &str = "// recursive\n";

pub struct Module {
    /// That of its one kernel.
    pub name: String,
    pub text: String,
}

/// The items of the text, by their names. A function can have a declaration and a definition.
struct Program<'a> {
    items: &'a [Item],
    named: HashMap<&'a str, Vec<usize>>,
}

pub fn modules(text: &str) -> Result<Vec<Module>> {
    let (header, items) = items::parse(text)?;
    let mut program = Program { items: &items, named: HashMap::new() };
    for (at, item) in items.iter().enumerate() {
        program.named.entry(&item.name).or_default().push(at);
    }
    let is_kernel = |item: &&Item| item.kind == Kind::Definition && item.name.starts_with(KERNEL);
    let is_kept = |item: &&Item| !item.callees.iter().any(|it| it == instructions::LEAVE_OUT);
    items
        .iter()
        .filter(is_kernel)
        .filter(is_kept)
        .map(|kernel| program.module(&header, kernel))
        .collect()
}

impl<'a> Program<'a> {
    fn module(&self, header: &str, kernel: &'a Item) -> Result<Module> {
        let mut called = HashSet::new();
        let recurses = self.recurses(&kernel.name, &mut Vec::new(), &mut called);
        let calls_by_address = called.iter().any(|it| it.starts_with('%'));
        let is_recursive = recurses || calls_by_address;
        // A panic takes the address of each function that would format its message, and never calls one.
        let is_idle = |item: &Item| {
            item.kind == Kind::Definition && !called.contains(&*item.name) && !calls_by_address
        };
        let text_of = |item: &'a Item| if is_idle(item) { item.head() } else { &item.text };
        let mut used = HashSet::from([&*kernel.name]);
        let mut unread = vec![&*kernel.name];
        while let Some(name) = unread.pop() {
            let mentioned = self.named[name].iter().flat_map(|&at| words(text_of(&self.items[at])));
            unread.extend(
                mentioned.filter(|&word| self.named.contains_key(word) && used.insert(word)),
            );
        }
        let mut text =
            [if is_recursive { RECURSIVE } else { "" }, header, instructions::SHARED_MEMORY]
                .concat();
        for item in self.items.iter().filter(|item| used.contains(&*item.name)) {
            let name = &item.name;
            let user = &kernel.name;
            if item.kind == Kind::External && name != ASSERTION
                || name.starts_with(instructions::PREFIX)
            {
                Err(format!(
                    "the kernel {user} needs the function `{name}`, which a GPU does not have; avoid it, or declare the operator `cpu_only`"
                ))?;
            }
            text += &if name == user { entry(item)? } else { text_of(item).to_owned() };
            if is_idle(item) {
                text += "{\ntrap;\n}\n";
            }
        }
        Ok(Module { name: kernel.name.clone(), text })
    }

    /// Whether a chain of calls from this function comes back to one that is on the `stack`. Each function
    /// that is called is added to `seen`.
    fn recurses(
        &self,
        name: &'a str,
        stack: &mut Vec<&'a str>,
        seen: &mut HashSet<&'a str>,
    ) -> bool {
        if !seen.insert(name) {
            return stack.contains(&name);
        }
        stack.push(name);
        let callees =
            self.named.get(name).into_iter().flatten().flat_map(|&at| &self.items[at].callees);
        let recurses = callees.filter(|callee| self.recurses(callee, stack, seen)).count() > 0;
        stack.pop();
        recurses
    }
}

/// A kernel's function as an entry point. The two differ in what the address of the argument means, so the
/// function must only load from it.
fn entry(kernel: &Item) -> Result<String> {
    let name = &kernel.name;
    let argument = format!("{name}_param_0");
    let mut lines = kernel.text.lines();
    let is_as_expected = lines.next() == Some(&format!(".visible .func {name}("))
        && lines
            .next()
            .is_some_and(|it| it.starts_with(&format!(".param .align 8 .b8 {argument}[")))
        && lines.next() == Some(")")
        && lines.all(|line| !line.contains(&argument) || line.starts_with("ld.param."));
    if !is_as_expected {
        return Err(items::unexpected(&format!("the argument of {name}")));
    }
    Ok(kernel.text.replacen(".func", ".entry", 1).replace(&argument, "argument"))
}
