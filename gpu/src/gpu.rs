//! A GPU as a device. Each call is checked against the contract, and then becomes jobs on the driver's queue.

use crate::driver::{Buffer, Description, Driver, Kernel, Result};
use crate::job::{Job, Order, View};
use crate::program::{Sink, compile};
use crate::report::RESULT_BYTES;
use crate::staging::Queue;
use gradtape_kernels::{
    Address, Class, Combine, DType, Device, DeviceError, Fold, Later, Measurement, Operand, Outbox, Program, Segment,
    Stats, contract,
};

const LEAST_SCRATCH_BYTES: u64 = 1 << 20;

/// A CUDA or OpenCL device. Calls queue their work and return, so an error may come from an earlier one.
pub struct Gpu {
    pub(crate) description: Description,
    pub(crate) queue: Queue,
    /// By number, with their sizes. A released segment's number is used again.
    segments: Vec<Option<(Buffer, u64)>>,
    scratch: Option<(Buffer, u64)>,
    pub(crate) tallies: Buffer,
}

impl Gpu {
    pub(crate) fn new(description: Description, driver: Box<dyn Driver>) -> Result<Gpu> {
        let mut queue = Queue::new(driver)?;
        let tallies = queue.driver.allocate(RESULT_BYTES)?;
        let mut gpu = Gpu { description, queue, segments: Vec::new(), scratch: None, tallies };
        gpu.scratch(LEAST_SCRATCH_BYTES).map(|_| gpu)
    }

    /// Memory for one primitive's own use. It may take the place of what an earlier call gave.
    pub(crate) fn scratch(&mut self, bytes: u64) -> Result<Buffer> {
        if let Some((buffer, _)) = self.scratch.take_if(|(_, size)| *size < bytes) {
            self.queue.driver.release(buffer);
        }
        if self.scratch.is_none() {
            let bytes = bytes.max(LEAST_SCRATCH_BYTES);
            self.scratch = Some((self.queue.driver.allocate(bytes)?, bytes));
        }
        Ok(self.scratch.map_or(Buffer(0), |(buffer, _)| buffer))
    }

    fn segment(&self, address: Address) -> (Option<Buffer>, Option<u64>) {
        usize::try_from(address.segment.0).ok().and_then(|number| *self.segments.get(number)?).unzip()
    }

    fn require_f64(&self, is_needed: bool) -> Result {
        match is_needed && !self.description.has_f64 {
            true => Err(DeviceError::Invalid(format!("{} does not compute with f64", self.description.name))),
            false => Ok(()),
        }
    }

    /// An operand that is known to lie in its segment.
    pub(crate) fn view(&self, operand: &Operand) -> Result<View> {
        let (buffer, size) = self.segment(operand.address);
        contract::operand(operand, size)?;
        self.require_f64(matches!(operand.layout.dtype, DType::F64 | DType::C128))?;
        Ok(View::new(buffer, operand.address.offset, &operand.layout))
    }

    fn views<'a>(&self, program: &Program, operands: impl IntoIterator<Item = &'a Operand>) -> Result<Vec<View>> {
        self.require_f64(program.code().iter().any(|&(_, class)| class == Class::F64))?;
        operands.into_iter().map(|operand| self.view(operand)).collect()
    }

    /// Launches a job over views that were checked against the contract, or that lie in the scratch memory.
    pub(crate) fn run(&mut self, kernel: Kernel, groups: u64, job: &Job) -> Result {
        // SAFETY: each view lies in its buffer, and no kernel reaches outside its views.
        unsafe { self.queue.launch(kernel, groups, job) }
    }

    /// Queues a kernel that writes to an address where there is no memory, to show how a fault is reported.
    ///
    /// `None` for OpenCL, where nothing confines such a write. On CUDA the device is then lost to this process.
    pub fn provoke_fault(&mut self) -> Option<Result> {
        let builder = gradtape_kernels::Builder::default();
        let program = builder.finish(&[builder.int(0, Class::I64)]);
        let mut job = Job::new(&[], Order::RowMajor, vec![View::dense(Buffer(256), 0, DType::I64, &[])], &[]);
        self.description.name.starts_with("cuda").then(|| {
            compile(&mut job, &program, 0, &[(program.results()[0], Sink::Stream(0))])?;
            // SAFETY: CUDA maps nothing in the first page, and stops a kernel that goes there.
            unsafe { self.queue.launch(Kernel::Map, 1, &job) }
        })
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        for (buffer, _) in self.segments.drain(..).flatten().chain(self.scratch) {
            self.queue.driver.release(buffer);
        }
        self.queue.driver.release(self.tallies);
    }
}

impl Outbox for Gpu {
    fn measure_later(
        &mut self,
        tensor: &Operand,
        inputs: &[Operand],
        suspect: [bool; 3],
    ) -> Result<Later<Measurement>> {
        let input = |it: &Operand| Ok(Some((self.view(it)?, it.layout.is_dense().then(|| it.layout.numel()))));
        let inputs = inputs.iter().map(input).collect::<Result<Vec<_>>>()?;
        self.queue_tally(self.view(tensor)?, &inputs, suspect)
    }

    fn read_later(&mut self, from: Address, bytes: u64) -> Result<Later<Vec<u8>>> {
        let (buffer, size) = self.segment(from);
        contract::bytes(from, bytes, size)?;
        // SAFETY: the bytes lie in the segment, and there are none if it is missing.
        unsafe { self.queue.read_later(buffer.unwrap_or(self.tallies), from.offset, bytes) }
    }

    fn collect(&mut self) {
        self.queue.collect();
    }
}

impl Device for Gpu {
    fn name(&self) -> String {
        self.description.name.clone()
    }

    fn facts(&self) -> Vec<(&'static str, String)> {
        let Description { model, driver, memory_bytes, facts, .. } = self.description.clone();
        let health =
            facts.iter().find(|(name, _)| *name == "uuid").map(|(_, uuid)| crate::health(uuid)).unwrap_or_default();
        [("model", model), ("driver", driver), ("memory", memory_bytes.to_string())]
            .into_iter()
            .chain(facts)
            .chain(health)
            .collect()
    }

    fn memory_bytes(&self) -> Option<u64> {
        Some(self.description.memory_bytes)
    }

    fn wait(&mut self) -> Result {
        self.queue.wait()
    }

    fn outbox(&mut self) -> Option<&mut dyn Outbox> {
        Some(self)
    }

    fn allocate(&mut self, bytes: u64) -> Result<Segment> {
        let segment = Some((self.queue.driver.allocate(bytes.max(1))?, bytes));
        let number = self.segments.iter().position(Option::is_none).unwrap_or(self.segments.len());
        self.segments.resize(self.segments.len().max(number + 1), None);
        self.segments[number] = segment;
        Ok(Segment(number as u64))
    }

    fn release(&mut self, segment: Segment) {
        if let Some((buffer, _)) =
            usize::try_from(segment.0).ok().and_then(|number| self.segments.get_mut(number)?.take())
        {
            self.queue.driver.release(buffer);
        }
    }

    fn write(&mut self, to: Address, bytes: &[u8]) -> Result {
        let (buffer, size) = self.segment(to);
        contract::bytes(to, bytes.len() as u64, size)?;
        // SAFETY: the bytes lie in the segment.
        buffer.map_or(Ok(()), |buffer| unsafe { self.queue.write(buffer, to.offset, bytes) })
    }

    fn read(&mut self, from: Address, bytes: u64, into: &mut Vec<u8>) -> Result {
        let (buffer, size) = self.segment(from);
        contract::bytes(from, bytes, size)?;
        // SAFETY: the bytes lie in the segment.
        buffer.map_or(Ok(()), |buffer| unsafe { self.queue.read(buffer, from.offset, bytes, into) })
    }

    fn peek(&self, _: Address, _: u64) -> Option<&[u8]> {
        None
    }

    fn measure(&mut self, tensor: &Operand) -> Result<Stats> {
        self.measure_now(self.view(tensor)?)
    }

    fn map(&mut self, program: &Program, inputs: &[Operand], outputs: &[Operand]) -> Result {
        let streams = self.views(program, outputs.iter().chain(inputs))?;
        contract::map(program, inputs, outputs)?;
        let Some(first) = outputs.first() else { return Ok(()) };
        let mut job = Job::new(&first.layout.shape, Order::Following(0), streams, &[]);
        let results: Vec<_> = program.results().iter().copied().zip((0..).map(Sink::Stream)).collect();
        compile(&mut job, program, outputs.len(), &results)?;
        self.run(Kernel::Map, job.groups(), &job)
    }

    fn reduce(&mut self, program: &Program, shape: &[u64], inputs: &[Operand], outputs: &[(Fold, Operand)]) -> Result {
        let (sources, targets) =
            (self.views(program, inputs)?, self.views(program, outputs.iter().map(|(_, output)| output))?);
        contract::reduce(program, shape, inputs, outputs)?;
        for ((&result, &(fold, _)), target) in program.results().iter().zip(outputs).zip(targets) {
            self.fold((program, result), shape, &sources, fold, target)?;
        }
        Ok(())
    }

    fn scan(&mut self, fold: Fold, input: &Operand, output: &Operand) -> Result {
        let views = (self.view(input)?, self.view(output)?);
        contract::scan(fold, input, output).and_then(|()| self.scan_lines(fold, views.0, views.1))
    }

    fn matmul(&mut self, left: &Operand, right: &Operand, addend: Option<&Operand>, output: &Operand) -> Result {
        let streams = self.views(&Program::default(), [left, right, output].into_iter().chain(addend))?;
        contract::matmul(left, right, addend, output).and_then(|()| self.multiply(streams))
    }

    fn gather(&mut self, source: &Operand, index: &Operand, output: &Operand) -> Result {
        let views = [self.view(source)?, self.view(index)?, self.view(output)?];
        contract::gather(source, index, output).and_then(|()| self.gather_lines(views.map(View::at_least_1d)))
    }

    fn scatter(&mut self, combine: Combine, source: &Operand, index: &Operand, output: &Operand) -> Result {
        let views = [self.view(source)?, self.view(index)?, self.view(output)?];
        contract::scatter(combine, source, index, output)
            .and_then(|()| self.scatter_lines(combine, views.map(View::at_least_1d)))
    }

    fn sort(&mut self, descending: bool, input: &Operand, positions: &Operand) -> Result {
        let [values, target] = [self.view(input)?, self.view(positions)?].map(View::at_least_1d);
        contract::sort(input, positions).and_then(|()| self.sort_lines(descending, &values, Some(target)).map(drop))
    }
}
