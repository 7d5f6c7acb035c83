//! A stack of matrices whose memory other threads write to directly, so that filling a slot copies no other.
//!
//! On Apple Silicon the GPU reads the same memory, and sees what was written before its work was queued.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::slice;
use std::sync::Arc;

use mlx_rs::{Array, ops, transforms};

use super::place::{Form, Place, Plane, Room};
use super::readers::{Read, Readers};
use super::slot_stack::SlotStack;
use crate::Result;
use crate::backend::{Kernels, Matrix, Projection, TILE_ROWS, Tiling};

/// About how much one task reads: enough for a disk, and little enough to be tiled from the L2 cache.
const TASK_BYTES: usize = 256 << 10;

/// The slots of each linear layer of an expert.
pub(super) struct Slots {
    /// A read into each slot, until its outcome is taken. These are dropped first, which ends them.
    reads: Vec<Option<Read>>,
    /// Keeps the stacks' memory alive.
    arrays: Vec<Array>,
    /// The stack and the rows of each task that reads a part of an expert.
    tasks: Arc<Vec<(Arc<Stack>, Range<usize>)>>,
    /// Each linear layer, with the stack that the model has of it.
    layers: Vec<(Arc<Experts>, SlotStack)>,
    kernels: &'static dyn Kernels,
}

/// One linear layer of all the experts.
struct Experts {
    place: Place,
    form: Form,
    height: usize,
}

struct Stack {
    experts: Arc<Experts>,
    /// Set if the kernels do not multiply a matrix as it is stored.
    tiling: Option<Box<dyn Tiling>>,
    /// The address and the size of each array: one for each plane, or one of tiles.
    memory: Vec<(usize, usize)>,
}

impl Slots {
    pub fn new(count: usize, kernels: &'static dyn Kernels) -> Self {
        let reads = (0..count).map(|_| None).collect();
        Self { reads, arrays: Vec::new(), tasks: Arc::default(), layers: Vec::new(), kernels }
    }

    /// Adds an empty stack for the experts at `place`, which are `like` once they are loaded.
    pub fn add_stack(&mut self, place: Place, like: &Matrix) -> Result<Rc<dyn Projection>> {
        let experts =
            Arc::new(Experts { place, form: Form::of(like), height: like.outputs() as usize });
        let stack = SlotStack::default();
        stack.replace(Some(self.allocate(experts.clone())?));
        self.layers.push((experts, stack.clone()));
        Ok(Rc::new(stack))
    }

    /// Frees the slots, and then makes `count` empty ones.
    pub fn resize(&mut self, count: usize) -> Result<()> {
        *self = Self { layers: std::mem::take(&mut self.layers), ..Self::new(count, self.kernels) };
        self.layers.iter().for_each(|(_, stack)| stack.replace(None));
        for (experts, stack) in self.layers.clone() {
            stack.replace(Some(self.allocate(experts)?));
        }
        Ok(())
    }

    fn allocate(&mut self, experts: Arc<Experts>) -> Result<Rc<dyn Projection>> {
        let Experts { ref place, ref form, height } = *experts;
        let shape = |plane: &Plane| [self.reads.len() as i32, height as i32, plane.width];
        let zeros = form.matrix(|plane| Ok(ops::zeros_dtype(&shape(plane), plane.dtype)?))?;
        let (projection, tiling) = self.kernels.empty_stack(zeros)?;
        transforms::eval(projection.arrays())?;
        let memory = |array: &&Array| {
            // SAFETY: the handle is live, and the array has been evaluated.
            let start = unsafe { mlx_sys::mlx_array_data_uint8(array.as_ptr()) };
            (start.expose_provenance(), array.nbytes())
        };
        let memory = projection.arrays().iter().map(memory).collect();
        self.arrays.extend(projection.arrays().into_iter().cloned());

        let row_bytes: usize = form.planes.iter().map(Plane::row_bytes).sum();
        let tasks = if place.is_scattered { 1 } else { (height * row_bytes / TASK_BYTES).max(1) };
        let rows = height.div_ceil(tasks).next_multiple_of(TILE_ROWS);
        let stack = Arc::new(Stack { experts, tiling, memory });
        let tasks =
            (0..height).step_by(rows).map(|first| (stack.clone(), first..height.min(first + rows)));
        Arc::make_mut(&mut self.tasks).extend(tasks);
        Ok(projection)
    }

    /// Starts to read `expert` into `slot`. No operation that reads this slot may be under way or still
    /// to be evaluated, and none may be made before [`Self::wait_for`] has succeeded.
    pub fn start_reading(&mut self, expert: usize, slot: usize, readers: &Readers) {
        // An earlier read into this slot ends before the next begins.
        self.reads[slot] = None;
        let tasks = self.tasks.clone();
        self.reads[slot] = Some(readers.start(tasks.len(), move |task| {
            let (stack, rows) = &tasks[task];
            // SAFETY: the read ends before `arrays` is dropped. It is the slot's only one, and its
            // tasks have different rows.
            unsafe { stack.read(expert, slot, rows.clone()) }
        }));
    }

    pub fn is_being_read(&self, slot: usize) -> bool {
        self.reads[slot].as_ref().is_some_and(|read| !read.has_ended())
    }

    /// Reads on this thread what no other has begun of `slot`.
    pub fn help_with(&self, slot: usize) {
        self.reads[slot].iter().for_each(Read::help);
    }

    /// After an error, the slot holds no expert.
    pub fn wait_for(&mut self, slot: usize) -> Result<()> {
        self.reads[slot].take().map_or(Ok(()), Read::finish)
    }
}

impl Stack {
    /// # Safety
    /// The stack's arrays are alive, and nothing else uses these `rows` of `slot`.
    unsafe fn read(&self, expert: usize, slot: usize, rows: Range<usize>) -> Result<()> {
        thread_local!(static ROOMS: RefCell<[Room; 3]> = RefCell::default());
        let Experts { place, form, height } = &*self.experts;
        let part_of = |(start, size): (usize, usize), bytes: Range<usize>| {
            assert!(bytes.end <= size);
            let start = std::ptr::with_exposed_provenance_mut::<u8>(start + bytes.start);
            // SAFETY: in bounds by the assertion, and alive and exclusive by the contract.
            unsafe { slice::from_raw_parts_mut(start, bytes.len()) }
        };
        let Some(tiling) = &self.tiling else {
            let first = slot * height + rows.start;
            return form.planes.iter().zip(&self.memory).try_for_each(|(plane, &memory)| {
                let bytes = first * plane.row_bytes()..(first + rows.len()) * plane.row_bytes();
                place.read(expert, plane, rows.clone(), part_of(memory, bytes))
            });
        };
        ROOMS.with_borrow_mut(|rooms| {
            let mut stored = Vec::new();
            for (plane, room) in form.planes.iter().zip(rooms) {
                let bytes = room.take(rows.len() * plane.row_bytes());
                place.read(expert, plane, rows.clone(), bytes)?;
                stored.push(&*bytes);
            }
            let tiles =
                part_of(self.memory[0], tiling.bytes_of(self.memory[0].0, slot, rows.clone()));
            tiling.fill(&stored, rows.len(), tiles);
            Ok(())
        })
    }
}
