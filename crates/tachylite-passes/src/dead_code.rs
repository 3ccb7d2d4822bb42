//! Dead code elimination (DCE).

use std::sync::Arc;

use tachylite_ir::{Module, Result};

/// [Removes](Module::remove_dead_code) what no output depends on, in nested modules too.
pub fn eliminate_dead_code(module: &Module) -> Result<Module> {
    let mut result = module.clone();
    result.remove_dead_code();
    for nested in result.modules_mut() {
        *nested = Arc::new(eliminate_dead_code(nested)?);
    }
    Ok(result)
}
