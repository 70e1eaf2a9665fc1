//! What a device shares with the program around it.

use gradtape_kernels::{Device, Serial, View};

use crate::arena::{Arena, for_each_seed};

#[test]
fn measuring_agrees_with_a_view() {
    for_each_seed(12, |dice, devices| {
        let (mut arena, dtype, shape) = (Arena::default(), dice.dtype(), dice.shape(2, 100_000));
        let tensor = arena.input(dice, dtype, &shape);
        for device in devices {
            let ((measured, viewed), _) = arena.run(device, |device| {
                let measured = device.measure(&tensor).unwrap();
                let storage = device.peek(tensor.address, tensor.layout.span().end).unwrap();
                (measured, View::new(storage, &tensor.layout).unwrap().stats(&Serial))
            });
            assert_eq!(measured, viewed);
        }
    });
}

#[test]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
fn subnormals_survive_a_host_that_flushes_them() {
    use gradtape_kernels::{Builder, Class, DType, Layout};

    let (mut arena, builder, shape) = (Arena::default(), Builder::default(), [1, 100, 100]);
    let [tiny, ones] =
        [1, 1f32.to_bits()].map(|bits| arena.add_with(Layout::contiguous(DType::F32, &shape), || bits.into()));
    let [sums, products] = [(); 2].map(|()| arena.contiguous(DType::F32, &shape));
    arena.expect_bits(&sums, &vec![3; 10_000]);
    arena.expect_bits(&products, &vec![300; 10_000]);
    let program = builder.finish(&[builder.input(0, Class::F32) + 2f64.powi(-148)]);
    let (inputs, outputs) = ([tiny], [sums]);
    let flushing = std::thread::spawn(move || {
        // SAFETY: this does what a host program may do, on a thread whose own arithmetic does not matter.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!("ldmxcsr [{}]", in(reg) &0x9fc0u32);
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("msr fpcr, {}", in(reg) 1u64 << 24);
        }
        // Their threads inherit the mode.
        arena.check(&mut crate::arena::devices(), |device| {
            device.map(&program, &inputs, &outputs)?;
            device.matmul(&outputs[0], &ones, None, &products)
        });
    });
    flushing.join().unwrap();
}
