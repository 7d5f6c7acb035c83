//! One frame of samples as the energies of mel bands.

use std::f64::consts::TAU;
use std::sync::Arc;

use realfft::num_complex::Complex32;
use realfft::{RealFftPlanner, RealToComplex};

use crate::resample::SAMPLE_RATE;

/// How frequencies are spaced, and the bands weighted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MelScale {
    /// Linear below 1 kHz and logarithmic above, with bands of equal area.
    Slaney,
    /// Logarithmic throughout, with bands of equal height.
    Htk,
}

impl MelScale {
    /// Above 1 kHz, one of Slaney's mels is this step in the frequency's logarithm.
    fn slaney_step() -> f64 {
        6.4f64.ln() / 27.0
    }

    fn mels(self, hertz: f64) -> f64 {
        match self {
            Self::Htk => 2595.0 * (1.0 + hertz / 700.0).log10(),
            Self::Slaney if hertz < 1000.0 => hertz * 0.015,
            Self::Slaney => 15.0 + (hertz / 1000.0).ln() / Self::slaney_step(),
        }
    }

    fn hertz(self, mels: f64) -> f64 {
        match self {
            Self::Htk => 700.0 * (10f64.powf(mels / 2595.0) - 1.0),
            Self::Slaney if mels < 15.0 => mels / 0.015,
            Self::Slaney => 1000.0 * ((mels - 15.0) * Self::slaney_step()).exp(),
        }
    }
}

/// A family's mel bands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MelSpec {
    /// The samples of a frame, which a periodic Hann window fades.
    pub frame: usize,
    /// The length of the Fourier transform. Zeros fill a shorter frame up.
    pub transform: usize,
    /// The number of bands.
    pub bands: usize,
    /// Where the first band starts and the last ends, in hertz.
    pub range: [f64; 2],
    /// How the bands are spaced.
    pub scale: MelScale,
    /// Whether the bands sum the spectrum's power, and not its magnitude.
    pub sums_power: bool,
}

/// A triangle over the spectrum, from bin `first` on.
struct Band {
    first: usize,
    weights: Vec<f32>,
}

/// Turns frames into mel bands.
pub struct MelBank {
    window: Vec<f32>,
    bands: Vec<Band>,
    sums_power: bool,
    transform: Arc<dyn RealToComplex<f32>>,
    input: Vec<f32>,
    spectrum: Vec<Complex32>,
    scratch: Vec<Complex32>,
    energies: Vec<f32>,
}

impl MelBank {
    /// Lays the bands out.
    pub fn new(spec: MelSpec) -> Self {
        let transform = RealFftPlanner::new().plan_fft_forward(spec.transform);
        let hann = |at: usize| (0.5 - 0.5 * (TAU * at as f64 / spec.frame as f64).cos()) as f32;
        Self {
            window: (0..spec.frame).map(hann).collect(),
            bands: (0..spec.bands).map(|band| Band::new(&spec, band)).collect(),
            sums_power: spec.sums_power,
            input: transform.make_input_vec(),
            spectrum: transform.make_output_vec(),
            scratch: transform.make_scratch_vec(),
            energies: Vec::new(),
            transform,
        }
    }

    /// The energy of each band in `frame`, before any logarithm.
    pub fn energies(&mut self, frame: &[f32]) -> impl Iterator<Item = f32> {
        self.input.fill(0.0);
        for ((input, sample), fade) in self.input.iter_mut().zip(frame).zip(&self.window) {
            *input = sample * fade;
        }
        self.transform
            .process_with_scratch(&mut self.input, &mut self.spectrum, &mut self.scratch)
            .expect("the transform made these buffers");
        self.energies.clear();
        self.energies.extend(self.spectrum.iter().map(Complex32::norm_sqr));
        if !self.sums_power {
            self.energies.iter_mut().for_each(|energy| *energy = energy.sqrt());
        }
        self.bands.iter().map(|Band { first, weights }| {
            weights.iter().zip(&self.energies[*first..]).map(|(weight, bin)| weight * bin).sum()
        })
    }
}

impl Band {
    fn new(spec: &MelSpec, index: usize) -> Self {
        let [low, high] = spec.range.map(|hertz| spec.scale.mels(hertz));
        let edge = |at: usize| low + (high - low) * at as f64 / (spec.bands + 1) as f64;
        let [start, peak, end] = [0, 1, 2].map(|at| spec.scale.hertz(edge(index + at)));
        let height = if spec.scale == MelScale::Slaney { 2.0 / (end - start) } else { 1.0 };
        let weight = |bin: usize| {
            let hertz = (bin * SAMPLE_RATE) as f64 / spec.transform as f64;
            (height * f64::min((hertz - start) / (peak - start), (end - hertz) / (end - peak)))
                as f32
        };
        let bins = 0..=spec.transform / 2;
        let first = bins.clone().find(|&bin| weight(bin) > 0.0).unwrap_or(0);
        let weights = bins.skip(first).map(weight).take_while(|&weight| weight > 0.0).collect();
        Self { first, weights }
    }
}
