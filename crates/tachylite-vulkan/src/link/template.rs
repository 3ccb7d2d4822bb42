//! The shaders of `shaders/`, as `cargo xtask shaders` compiled them.

use std::collections::HashMap;
use std::sync::OnceLock;

use miniz_oxide::inflate::decompress_to_vec;
use rspirv::dr::{self, Operand};
use rspirv::spirv::{Decoration, Op};

use super::Id;

/// A shader whose hooks are still placeholders.
pub(crate) struct Template {
    pub name: &'static str,
    deflated: &'static [u8],
    parsed: OnceLock<Parsed>,
}

pub(super) struct Parsed {
    /// The module without its debug names.
    pub module: dr::Module,
    pub functions: HashMap<String, Id>,
    /// The constant id of each specialisation constant.
    pub constants: HashMap<String, u32>,
}

/// The [`Template`] of `shaders/NAME.comp`, which is embedded here and parsed on first use.
macro_rules! template {
    ($name:literal) => {{
        static TEMPLATE: $crate::link::Template = $crate::link::Template::new(
            $name,
            include_bytes!(concat!(env!("OUT_DIR"), "/", $name, ".spv")),
        );
        &TEMPLATE
    }};
}
pub(crate) use template;

impl Template {
    pub const fn new(name: &'static str, deflated: &'static [u8]) -> Self {
        Self {
            name,
            deflated,
            parsed: OnceLock::new(),
        }
    }

    pub(super) fn parsed(&self) -> &Parsed {
        self.parsed.get_or_init(|| {
            let spirv = decompress_to_vec(self.deflated).expect("the build compressed it");
            let words: Vec<u32> = bytemuck::pod_collect_to_vec(&spirv);
            Parsed::new(dr::load_words(words).expect("the embedded SPIR-V is valid"))
        })
    }
}

impl Parsed {
    fn new(mut module: dr::Module) -> Self {
        module.debug_string_source.clear();
        let debug_names = std::mem::take(&mut module.debug_names);
        let names: HashMap<Id, &str> = (debug_names.iter())
            .filter(|instruction| instruction.class.opcode == Op::Name)
            .map(|name| {
                let (id, text) = (&name.operands[0], &name.operands[1]);
                (id.unwrap_id_ref(), text.unwrap_literal_string())
            })
            .collect();

        // glslang appends the parameter types to a function's name, after a parenthesis.
        let functions = module.functions.iter().filter_map(|function| {
            let id = function.def_id()?;
            Some((names.get(&id)?.split('(').next()?.to_owned(), id))
        });
        let constants = (module.annotations.iter()).filter_map(|note| match note.operands[..] {
            [
                Operand::IdRef(id),
                Operand::Decoration(Decoration::SpecId),
                Operand::LiteralBit32(constant_id),
            ] => Some(((*names.get(&id)?).to_owned(), constant_id)),
            _ => None,
        });
        Self {
            functions: functions.collect(),
            constants: constants.collect(),
            module,
        }
    }
}
