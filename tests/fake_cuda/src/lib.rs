//! A stand-in for NVIDIA's driver library, for tests. It interprets the PTX that it is given.
//!
//! Build it with `--release`, and copy it as `libcuda.so.1` into a folder on a child process's `LD_LIBRARY_PATH`.
//!
//! Streams are asynchronous: a command runs, and touches host memory, only at a wait or when its queue is deeper than
//! the lag. Every access is checked for bounds (700) and alignment (716), and fresh memory is poisoned. A group's
//! threads run in turn to each barrier, and even launches run their groups and threads backwards.
//!
//! It refuses what NVIDIA's driver refuses: a call with no context, any call after a sticky error or in a forked child,
//! and a wait or an allocation during a capture, which also spoils that capture. What the driver would not notice, but
//! gradtape must not do, aborts the process with a message: using a destroyed stream, sharing pinned memory with a forked
//! child, an asynchronous copy of memory that is not registered, giving back what queued work still uses, and a barrier
//! that some threads miss.
//!
//! # Settings
//!
//! They are read once. A LAUNCH is `N`, the Nth of the process, or `KERNEL:N`, the Nth of that kernel. Both count
//! from 1, over all devices.
//!
//! | Variable | Default | Meaning |
//! |---|---|---|
//! | `FAKE_CUDA_DEVICES` | 1 | How many devices there are. With 0, `cuInit` returns 100. |
//! | `FAKE_CUDA_INIT_ERROR` | 0 | What `cuInit` returns. |
//! | `FAKE_CUDA_MEMORY` | 1073741824 | The bytes of each device. |
//! | `FAKE_CUDA_LAG` | 64 | How many commands a stream holds back. |
//! | `FAKE_CUDA_SHARES_MAIN_MEMORY` | `false` | Kernels may read the process's own memory, so that CPU tensors can stand in for a GPU's. Since the CPU does not queue its writes, commands then run at once, and only their results and faults are held back. |
//! | `FAKE_CUDA_FAULT` | | `CODE@LAUNCH`: that launch is accepted, and fails in place of running. |
//! | `FAKE_CUDA_STICKY` | by code | `true` or `false`: whether that fault is sticky. |
//! | `FAKE_CUDA_REFUSE` | | `CODE@LAUNCH`: that call of `cuLaunchKernel` returns the code, and no harm is done. |
//! | `FAKE_CUDA_FLIP` | | `BIT@LAUNCH`: flips that bit, modulo the width, in the first store to global memory. |
//! | `FAKE_CUDA_UNFUSED_DEVICE` | | The number of a device whose fma rounds twice. |
//! | `FAKE_CUDA_LOG` | | A file to append the log to. |
//!
//! A sticky fault drops all of the device's queued work and its memory, and every later call that needs its context
//! returns the code. Any other fault loses only that launch, and its stream's next wait returns the code, once.
//!
//! # The log
//!
//! These lines are written when the call is made:
//!
//! ```text
//! load
//! launch NUMBER KERNEL GROUPS
//! captured
//! upload BYTES
//! download BYTES
//! wait
//! ```

mod api;
mod arithmetic;
mod capture;
mod code;
mod decode;
mod device;
mod driver;
mod errors;
mod execute;
mod float_mode;
mod fork;
mod memory;
mod parse;
mod settings;
#[cfg(test)]
mod tests;
