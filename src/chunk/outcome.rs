//! What a step found.

use burn::module::Module;
use burn::optim::GradientsParams;

use super::Error;
use super::gradients::ParameterGradients;
use super::norm::Observation;

/// The loss, gradients and norms' statistics of the whole batch. The model is still unchanged.
#[must_use = "the model learns nothing until this is finished"]
pub struct Outcome {
    pub(super) loss: f64,
    pub(super) gradients: ParameterGradients,
    pub(super) observations: Vec<Observation>,
}

impl Outcome {
    /// Of the whole batch.
    pub fn loss(&self) -> f64 {
        self.loss
    }

    /// Updates the running statistics, once for each norm call, and returns the gradients for a Burn optimiser.
    pub fn finish(self, model: &impl Module) -> GradientsParams {
        self.observations.iter().for_each(Observation::apply);
        self.gradients.into_burn(model)
    }

    pub(super) fn checked(self) -> Result<Self, Error> {
        if self.observations.iter().all(Observation::has_variance) { Ok(self) } else { Err(Error::OneValue) }
    }
}

impl std::fmt::Debug for Outcome {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_struct("Outcome").field("loss", &self.loss).finish_non_exhaustive()
    }
}
