//! A GPU as a device. Each call is checked against the contract, and then becomes jobs on the driver's queue.

use crate::driver::{Buffer, Description, Driver, Kernel, MOST_BUFFERS, Result};
use crate::item::{Item, Located};
use crate::job::{Job, Order, View};
use crate::program::{Sink, compile};
use crate::queue::Queue;
use gradtape_kernels::{
    Address, Class, Combine, DType, Device, DeviceError, Fold, Later, Measurement, Operand, Outbox, Program, Segment,
    Stats, contract,
};

const LEAST_SCRATCH_BYTES: u64 = 1 << 20;
/// Holds the longest program.
const JOB_BYTES: u64 = 1 << 20;

/// A CUDA or OpenCL device. Calls queue their work and return, so an error may come from an earlier one.
pub struct Gpu {
    pub(crate) description: Description,
    pub(crate) queue: Queue<dyn Driver>,
    /// By number, with their sizes. A released segment's number is used again.
    segments: Vec<Option<(Buffer, u64)>>,
    scratch: Option<(Buffer, u64)>,
    /// Each job overwrites the one before, in the queue's order.
    job: Buffer,
    job_words: Vec<u64>,
    /// For a result that the host reads, while the scratch memory is in use.
    pub(crate) one_value: Buffer,
}

impl Gpu {
    pub(crate) fn new(description: Description, driver: Box<dyn Driver>) -> Result<Gpu> {
        let mut queue = Queue::new(driver, &description)?;
        let (job, one_value) = (queue.driver.allocate(JOB_BYTES)?, queue.driver.allocate(8)?);
        let (segments, job_words) = Default::default();
        let mut gpu = Gpu { description, queue, segments, scratch: None, job, job_words, one_value };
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

    /// The buffer that some bytes are known to lie in. It may be missing only if there are none.
    fn buffer_of(&self, address: Address, bytes: u64) -> Result<Option<Buffer>> {
        let (buffer, size) = self.segment(address);
        contract::bytes(address, bytes, size).map(|()| buffer)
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
        unsafe { self.launch(kernel, groups, job) }
    }

    /// # Safety
    /// All that the job reaches must lie in its streams' buffers.
    unsafe fn launch(&mut self, kernel: Kernel, groups: u64, job: &Job) -> Result {
        if groups == 0 {
            return Ok(());
        }
        let groups =
            i32::try_from(groups).map_err(|_| DeviceError::Invalid("that is too much for one kernel".to_owned()))?;
        let Gpu { queue, job_words: words, .. } = self;
        job.encode(words)?;
        let mut arguments = [self.job; 1 + MOST_BUFFERS];
        for (argument, stream) in arguments[1..].iter_mut().zip(&job.streams) {
            *argument = stream.buffer.unwrap_or(self.job);
        }
        assert!(8 * words.len() as u64 <= JOB_BYTES, "the contract bounds a program's length");
        // SAFETY: words are bytes too, the job fits its buffer, and the caller vouches for the rest.
        unsafe {
            queue.write(self.job, 0, std::slice::from_raw_parts(words.as_ptr().cast(), 8 * words.len()))?;
            queue.driver.launch(kernel, groups as u32, &arguments)
        }
    }

    /// An operand that is known to lie in its segment, as the kernel that measures takes it.
    fn locate<'a>(&self, operand: &'a Operand) -> Result<(Buffer, Located<'a>)> {
        let buffer = self.view(operand)?.buffer.unwrap_or(self.job);
        Ok((buffer, Located { address: self.queue.address(buffer, operand.address.offset), layout: &operand.layout }))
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
            unsafe { self.launch(Kernel::Map, 1, &job) }
        })
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        for (buffer, _) in self.segments.drain(..).flatten().chain(self.scratch) {
            self.queue.driver.release(buffer);
        }
        self.queue.driver.release(self.job);
        self.queue.driver.release(self.one_value);
    }
}

impl Outbox for Gpu {
    fn measure_later(
        &mut self,
        tensor: &Operand,
        inputs: &[Operand],
        suspect: [bool; 3],
    ) -> Result<Later<Measurement>> {
        let ((buffer, tensor), inputs) = (self.locate(tensor)?, inputs.iter().map(|input| self.locate(input)));
        let (buffers, inputs): (Vec<_>, Vec<_>) =
            inputs.map(|it| it.map(|(of, at)| (of, Some(at)))).collect::<Result<_>>()?;
        let (mut item, request) = Item::measuring(tensor, &inputs, suspect)?;
        let given =
            buffers.into_iter().zip(request.inputs.unwrap_or_default()).filter_map(|(it, input)| input.map(|_| it));
        item.buffers = [buffer].into_iter().chain(given).collect();
        // SAFETY: each operand lies in its segment.
        let later = unsafe { self.queue.measure_later((item, request)) }?;
        self.queue.submit().map(|()| later)
    }

    fn read_later(&mut self, from: Address, bytes: u64) -> Result<Later<Vec<u8>>> {
        let buffer = self.buffer_of(from, bytes)?;
        // SAFETY: the bytes lie in the segment, and there are none if it is missing.
        let later = unsafe { self.queue.read_later(buffer.unwrap_or(self.job), from.offset, bytes) }?;
        self.queue.submit().map(|()| later)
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
        let buffer = self.buffer_of(to, bytes.len() as u64)?;
        // SAFETY: the bytes lie in the segment.
        buffer.map_or(Ok(()), |buffer| unsafe { self.queue.write(buffer, to.offset, bytes) })
    }

    fn read(&mut self, from: Address, bytes: u64, into: &mut Vec<u8>) -> Result {
        let buffer = self.buffer_of(from, bytes)?;
        // SAFETY: the bytes lie in the segment.
        buffer.map_or(Ok(()), |buffer| unsafe { self.queue.read(buffer, from.offset, bytes, into) })
    }

    fn peek(&self, _: Address, _: u64) -> Option<&[u8]> {
        None
    }

    fn measure(&mut self, tensor: &Operand) -> Result<Stats> {
        let later = self.measure_later(tensor, &[], [false; 3])?;
        self.queue.wait()?;
        let damaged = || DeviceError::Invalid(format!("{} gave damaged statistics", self.description.name));
        later.get().map(|measurement| measurement.stats).ok_or_else(damaged)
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
