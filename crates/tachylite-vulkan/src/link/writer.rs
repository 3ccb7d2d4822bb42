//! Editing a template's SPIR-V: types, constants, instructions and function bodies.
//!
//! Methods take `&self`, so that emitting code nests like the expression that it emits. They do not
//! fail either: the first mismatch with the template is kept, and [`Writer::finish`] returns it.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use rspirv::binary::Assemble;
use rspirv::dr::{self, Instruction, Operand};
use rspirv::spirv::{
    AddressingModel, Capability, Decoration, ExecutionMode, FPEncoding, GlslStd450Op, LoopControl,
    MemoryModel, Op, Scope, SelectionControl, StorageClass,
};
use tachylite_ir::{Error, Result, ensure, error};

use super::template::{Parsed, Template};
use crate::driver::FloatControls;

/// A SPIR-V result: a value, a type, a function or a label.
pub(crate) type Id = u32;

type Declaration = (Op, Option<Id>, Vec<Operand>);

pub(crate) struct Writer {
    template: &'static Parsed,
    state: RefCell<WriterState>,
}

#[derive(Default)]
struct WriterState {
    module: dr::Module,
    next_id: Id,
    /// The types and constants so far. SPIR-V forbids declaring a scalar or vector type twice.
    declared: HashMap<Declaration, Id>,
    /// Where each global result is in the module.
    positions: HashMap<Id, usize>,
    /// The body of the function being written. Instructions go to its last block.
    blocks: Vec<dr::Block>,
    replaced: HashSet<Id>,
    constants: Vec<[u32; 2]>,
    failure: Option<Error>,
}

pub(super) fn ids(ids: &[Id]) -> Vec<Operand> {
    ids.iter().copied().map(Operand::IdRef).collect()
}

impl Writer {
    pub(super) fn new(template: &'static Template) -> Self {
        let template = template.parsed();
        let mut state = WriterState {
            module: template.module.clone(),
            next_id: (template.module.header.as_ref()).map_or(1, |header| header.bound),
            ..WriterState::default()
        };
        for (position, global) in template.module.types_global_values.iter().enumerate() {
            let Some(id) = global.result_id else { continue };
            state.positions.insert(id, position);
            let opcode = global.class.opcode;
            if !matches!(opcode, Op::SpecConstant | Op::Variable) {
                let declaration = (opcode, global.result_type, global.operands.clone());
                state.declared.insert(declaration, id);
            }
        }
        if let Some(model) = &mut state.module.memory_model {
            model.operands[0] = AddressingModel::PhysicalStorageBuffer64.into();
        }
        let writer = Self {
            template,
            state: RefCell::new(state),
        };
        writer.require(Capability::PhysicalStorageBufferAddresses);
        writer
    }

    pub(super) fn fail(&self, failure: Error) {
        self.state.borrow_mut().failure.get_or_insert(failure);
    }

    fn fresh_id(&self) -> Id {
        let next_id = &mut self.state.borrow_mut().next_id;
        *next_id += 1;
        *next_id - 1
    }

    pub(super) fn require(&self, capability: Capability) {
        let capabilities = &mut self.state.borrow_mut().module.capabilities;
        let wanted = Instruction::new(Op::Capability, None, None, vec![capability.into()]);
        if !capabilities.contains(&wanted) {
            capabilities.push(wanted);
        }
    }

    pub(super) fn require_extension(&self, name: &str) {
        let extensions = &mut self.state.borrow_mut().module.extensions;
        let wanted = Instruction::new(Op::Extension, None, None, vec![name.into()]);
        if !extensions.contains(&wanted) {
            extensions.push(wanted);
        }
    }

    /// Makes the template's 16-bit floats, and its matrices of them, `bf16`.
    pub(super) fn use_bf16(&self) {
        self.require_extension("SPV_KHR_bfloat16");
        self.require(Capability::BFloat16TypeKHR);
        self.require(Capability::BFloat16CooperativeMatrixKHR);
        let state = &mut *self.state.borrow_mut();
        let half = (Op::TypeFloat, None, vec![16_u32.into()]);
        if let Some(id) = state.declared.remove(&half) {
            let operands = vec![16_u32.into(), FPEncoding::BFloat16KHR.into()];
            state.module.types_global_values[state.positions[&id]].operands = operands.clone();
            state.declared.insert((Op::TypeFloat, None, operands), id);
        }
    }

    /// Asks for as much of IEEE 754 as the device can promise.
    pub(super) fn control_floats(&self, controls: &FloatControls) {
        let ask = |capability, mode: ExecutionMode, widths: &[u32]| {
            for &width in widths {
                self.require(capability);
                let module = &mut self.state.borrow_mut().module;
                let main = module.entry_points[0].operands[1].clone();
                let operands = vec![main, mode.into(), Operand::LiteralBit32(width)];
                let request = Instruction::new(Op::ExecutionMode, None, None, operands);
                module.execution_modes.push(request);
            }
        };
        ask(
            Capability::SignedZeroInfNanPreserve,
            ExecutionMode::SignedZeroInfNanPreserve,
            &controls.special_values,
        );
        ask(
            Capability::DenormPreserve,
            ExecutionMode::DenormPreserve,
            &controls.subnormals,
        );
        ask(
            Capability::RoundingModeRTE,
            ExecutionMode::RoundingModeRTE,
            &controls.nearest_even,
        );
    }

    /// Keeps the driver from fusing or reordering an arithmetic instruction with others.
    pub(super) fn forbid_contraction(&self, result: Id) {
        let operands = vec![Operand::IdRef(result), Decoration::NoContraction.into()];
        let annotations = &mut self.state.borrow_mut().module.annotations;
        annotations.push(Instruction::new(Op::Decorate, None, None, operands));
    }

    /// The scope of an atomic operation that all invocations of a dispatch share.
    pub(super) fn device_scope(&self) -> Scope {
        let model = self.template.module.memory_model.as_ref();
        if model.is_some_and(|model| model.operands[1] == MemoryModel::Vulkan.into()) {
            self.require(Capability::VulkanMemoryModelDeviceScope);
        }
        Scope::Device
    }

    /// Withdraws every request to unroll a loop.
    pub(super) fn keep_loops_rolled(&self) {
        let module = &mut self.state.borrow_mut().module;
        let instructions = module.all_inst_iter_mut();
        for merge in instructions.filter(|found| found.class.opcode == Op::LoopMerge) {
            merge.operands[2] = LoopControl::DONT_UNROLL.into();
        }
    }

    /// Gives a specialisation constant its value.
    pub fn specialize(&self, name: &str, value: impl TryInto<u32>) {
        match (self.template.constants.get(name), value.try_into()) {
            (Some(&id), Ok(value)) => self.state.borrow_mut().constants.push([id, value]),
            _ => self.fail(error!(Internal, "the constant {name} cannot be set")),
        }
    }

    /// A global that is distinct from all others, as one with decorations must be.
    pub(super) fn declare_new(&self, opcode: Op, ty: Option<Id>, operands: Vec<Operand>) -> Id {
        let id = self.fresh_id();
        let state = &mut *self.state.borrow_mut();
        let globals = &mut state.module.types_global_values;
        state.positions.insert(id, globals.len());
        globals.push(Instruction::new(opcode, ty, Some(id), operands));
        id
    }

    /// A type or a constant, declared on first use.
    pub(super) fn declare(&self, opcode: Op, ty: Option<Id>, operands: Vec<Operand>) -> Id {
        let declaration = (opcode, ty, operands);
        if let Some(&id) = self.state.borrow().declared.get(&declaration) {
            return id;
        }
        let id = self.declare_new(opcode, ty, declaration.2.clone());
        self.state.borrow_mut().declared.insert(declaration, id);
        id
    }

    pub(super) fn pointer_type(&self, class: StorageClass, pointee: Id) -> Id {
        let operands = vec![class.into(), Operand::IdRef(pointee)];
        self.declare(Op::TypePointer, None, operands)
    }

    pub(super) fn variable(&self, class: StorageClass, ty: Id) -> Id {
        let pointer = self.pointer_type(class, ty);
        let id = self.declare_new(Op::Variable, Some(pointer), vec![class.into()]);
        let module = &mut self.state.borrow_mut().module;
        module.entry_points[0].operands.push(Operand::IdRef(id));
        id
    }

    /// A block whose one member is `array`, with elements `stride` bytes apart.
    pub(super) fn block_type(&self, array: Id, stride: u32, writable: bool) -> Id {
        use Operand::{IdRef, LiteralBit32 as Literal};
        let block = self.declare_new(Op::TypeStruct, None, ids(&[array]));
        let annotations = &mut self.state.borrow_mut().module.annotations;
        let mut annotate = |opcode, operands: &[Operand]| {
            annotations.push(Instruction::new(opcode, None, None, operands.to_vec()));
        };
        let stride = [
            IdRef(array),
            Decoration::ArrayStride.into(),
            Literal(stride),
        ];
        annotate(Op::Decorate, &stride);
        annotate(Op::Decorate, &[IdRef(block), Decoration::Block.into()]);
        let offset = [
            IdRef(block),
            Literal(0),
            Decoration::Offset.into(),
            Literal(0),
        ];
        annotate(Op::MemberDecorate, &offset);
        if !writable {
            let read_only = [IdRef(block), Literal(0), Decoration::NonWritable.into()];
            annotate(Op::MemberDecorate, &read_only);
        }
        block
    }

    fn global(&self, id: Id) -> Option<Instruction> {
        let state = self.state.borrow();
        Some(state.module.types_global_values[*state.positions.get(&id)?].clone())
    }

    /// The bits of a value, if it is a constant.
    pub(super) fn constant_bits(&self, id: Id) -> Option<u64> {
        let global = self.global(id)?;
        match (global.class.opcode, &global.operands[..]) {
            (Op::Constant, &[Operand::LiteralBit32(bits)]) => Some(bits.into()),
            (Op::Constant, &[Operand::LiteralBit64(bits)]) => Some(bits),
            _ => None,
        }
    }

    pub(super) fn null(&self, ty: Id) -> Id {
        self.declare(Op::ConstantNull, Some(ty), Vec::new())
    }

    fn append(&self, instruction: Instruction) {
        match self.state.borrow_mut().blocks.last_mut() {
            Some(block) => block.instructions.push(instruction),
            None => unreachable!("code is emitted only inside a hook"),
        }
    }

    /// An instruction with no result.
    pub(super) fn statement(&self, opcode: Op, operands: Vec<Operand>) {
        self.append(Instruction::new(opcode, None, None, operands));
    }

    pub(super) fn instruction(&self, opcode: Op, ty: Id, operands: Vec<Operand>) -> Id {
        let id = self.fresh_id();
        self.append(Instruction::new(opcode, Some(ty), Some(id), operands));
        id
    }

    /// An instruction whose operands are all values.
    pub(super) fn op(&self, opcode: Op, ty: Id, operands: &[Id]) -> Id {
        self.instruction(opcode, ty, ids(operands))
    }

    /// One of GLSL's built-in functions.
    pub(super) fn built_in(&self, function: GlslStd450Op, ty: Id, arguments: &[Id]) -> Id {
        let set = self.template.module.ext_inst_imports[0].result_id;
        let mut operands = ids(set.as_slice());
        operands.push(Operand::LiteralExtInstInteger(function as u32));
        operands.extend(ids(arguments));
        self.instruction(Op::ExtInst, ty, operands)
    }

    fn function(&self, name: &str) -> Id {
        self.template
            .functions
            .get(name)
            .copied()
            .unwrap_or_else(|| {
                self.fail(error!(Internal, "the shader has no function {name}"));
                0
            })
    }

    /// Calls one of the template's functions.
    pub(super) fn call(&self, name: &str, ty: Id, arguments: &[Id]) -> Id {
        let operands = [&[self.function(name)], arguments].concat();
        self.op(Op::FunctionCall, ty, &operands)
    }

    fn begin_block(&self, label: Id) {
        self.state.borrow_mut().blocks.push(dr::Block {
            label: Some(Instruction::new(Op::Label, None, Some(label), Vec::new())),
            instructions: Vec::new(),
        });
    }

    fn current_label(&self) -> Id {
        let state = self.state.borrow();
        let label = state.blocks.last().and_then(dr::Block::label_id);
        label.unwrap_or_default()
    }

    /// Runs `body` if there is no condition or it holds. Its values, of type `ty`, are otherwise zero.
    pub(super) fn when(
        &self,
        condition: Option<Id>,
        ty: Id,
        body: impl FnOnce() -> Vec<Id>,
    ) -> Vec<Id> {
        let Some(condition) = condition else {
            return body();
        };
        let (before, taken, merge) = (self.current_label(), self.fresh_id(), self.fresh_id());
        let control = vec![Operand::IdRef(merge), SelectionControl::NONE.into()];
        self.statement(Op::SelectionMerge, control);
        self.statement(Op::BranchConditional, ids(&[condition, taken, merge]));
        self.begin_block(taken);
        let values = body();
        let end = self.current_label();
        self.statement(Op::Branch, ids(&[merge]));
        self.begin_block(merge);
        let merged = |value| self.op(Op::Phi, ty, &[value, end, self.null(ty), before]);
        values.into_iter().map(merged).collect()
    }

    /// The types of a composite's members; none for a scalar.
    fn members(&self, ty: Id) -> Vec<Id> {
        let Some(global) = self.global(ty) else {
            return Vec::new();
        };
        match (global.class.opcode, &global.operands[..]) {
            (Op::TypeStruct, members) => members.iter().map(Operand::unwrap_id_ref).collect(),
            (
                Op::TypeVector | Op::TypeMatrix,
                &[Operand::IdRef(member), Operand::LiteralBit32(count)],
            ) => vec![member; count as usize],
            (Op::TypeArray, &[Operand::IdRef(member), Operand::IdRef(count)]) => {
                vec![member; self.constant_bits(count).unwrap_or(0) as usize]
            }
            _ => Vec::new(),
        }
    }

    /// The scalars of a value, in order.
    pub(super) fn flatten(&self, value: Id, ty: Id) -> Vec<Id> {
        let members = self.members(ty);
        if members.is_empty() {
            return vec![value];
        }
        let scalars = members.into_iter().zip(0..).flat_map(|(member, position)| {
            let operands = vec![Operand::IdRef(value), Operand::LiteralBit32(position)];
            self.flatten(
                self.instruction(Op::CompositeExtract, member, operands),
                member,
            )
        });
        scalars.collect()
    }

    /// A value made of the given scalars, and zeros once they run out.
    pub(super) fn compose(&self, ty: Id, scalars: &mut dyn Iterator<Item = Id>) -> Id {
        let members = self.members(ty);
        if members.is_empty() {
            return scalars.next().unwrap_or_else(|| self.null(ty));
        }
        let members = members.iter().map(|&member| self.compose(member, scalars));
        self.op(Op::CompositeConstruct, ty, &members.collect::<Vec<_>>())
    }

    /// Replaces a hook's body. `body` gets the scalars of its parameters, the last `N` apart from the
    /// rest, and gives the scalars of its result.
    pub(super) fn replace<const N: usize>(
        &self,
        name: &str,
        body: impl FnOnce(&[Id], [Id; N]) -> Vec<Id>,
    ) {
        let id = self.function(name);
        let functions = &self.template.module.functions;
        let Some(position) = functions
            .iter()
            .position(|found| found.def_id() == Some(id))
        else {
            return;
        };
        self.begin_block(self.fresh_id());
        let parameters = functions[position].parameters.iter();
        let scalars: Vec<Id> = parameters
            .filter_map(|parameter| parameter.result_id.zip(parameter.result_type))
            .flat_map(|(value, ty)| self.flatten(value, ty))
            .collect();
        let Some((values, &coordinates)) = scalars.split_last_chunk() else {
            return self.fail(error!(Internal, "{name} has too few parameters"));
        };
        let mut results = body(values, coordinates).into_iter();

        let void = self.declare(Op::TypeVoid, None, Vec::new());
        let definition = functions[position].def.as_ref();
        match definition.and_then(|definition| definition.result_type) {
            Some(ty) if ty != void => {
                self.statement(Op::ReturnValue, ids(&[self.compose(ty, &mut results)]));
            }
            _ => self.statement(Op::Return, Vec::new()),
        }
        let state = &mut *self.state.borrow_mut();
        state.module.functions[position].blocks = std::mem::take(&mut state.blocks);
        state.replaced.insert(id);
    }

    /// The finished SPIR-V, and the values of its specialisation constants.
    pub(super) fn finish(self) -> Result<(Vec<u32>, Vec<[u32; 2]>)> {
        let mut state = self.state.into_inner();
        if let Some(failure) = state.failure {
            return Err(failure);
        }
        let called = remove_uncalled_functions(&mut state.module);
        for (name, id) in &self.template.functions {
            let is_open = name.starts_with("hook_") && !state.replaced.contains(id);
            ensure!(
                !(is_open && called.contains(id)),
                Internal,
                "{name} was not filled"
            );
        }
        for (name, &id) in &self.template.constants {
            let is_set = state.constants.iter().any(|constant| constant[0] == id);
            ensure!(is_set, Internal, "the constant {name} was not set");
        }
        if let Some(header) = &mut state.module.header {
            header.bound = state.next_id;
        }
        Ok((state.module.assemble(), state.constants))
    }
}

/// Drops the part of the math library that the kernel does not use. Returns the functions left.
fn remove_uncalled_functions(module: &mut dr::Module) -> HashSet<Id> {
    let mut called = HashSet::new();
    let mut pending = vec![module.entry_points[0].operands[1].unwrap_id_ref()];
    while let Some(id) = pending.pop() {
        if called.insert(id) {
            let function = (module.functions.iter()).find(|function| function.def_id() == Some(id));
            let instructions = function.into_iter().flat_map(dr::Function::all_inst_iter);
            let calls = instructions.filter(|found| found.class.opcode == Op::FunctionCall);
            pending.extend(calls.map(|call| call.operands[0].unwrap_id_ref()));
        }
    }
    (module.functions).retain(|function| function.def_id().is_some_and(|id| called.contains(&id)));

    let defined = module.all_inst_iter().filter_map(|found| found.result_id);
    let defined: HashSet<Id> = defined.collect();
    (module.annotations).retain(|note| defined.contains(&note.operands[0].unwrap_id_ref()));
    called
}
