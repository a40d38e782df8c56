//! What a step found.

use burn::module::Module;
use burn::optim::GradientsParams;

use super::Error;
use super::gradients::ParameterGradients;
use super::norm::Observation;

/// The loss, gradients and norms' statistics of the whole batch. The model is still unchanged.
#[must_use = "the model learns nothing until this is finished"]
pub struct Outcome {
    pub(crate) loss: f64,
    pub(crate) gradients: ParameterGradients,
    pub(super) observations: Vec<Observation>,
}

impl Outcome {
    /// Of the whole batch.
    pub fn loss(&self) -> f64 {
        self.loss
    }

    /// Updates the running statistics, once for each norm call, and returns the gradients for a Burn optimiser.
    pub fn finish(self, model: &impl Module) -> GradientsParams {
        self.update_running_statistics();
        self.gradients.into_burn(model)
    }

    pub(crate) fn update_running_statistics(&self) {
        self.observations.iter().for_each(Observation::apply);
    }

    /// That of this loss plus a later one of the same parameters.
    pub(crate) fn plus(mut self, later: Self) -> Self {
        self.observations.extend(later.observations);
        self.gradients.add_all(later.gradients);
        Self { loss: self.loss + later.loss, ..self }
    }

    /// For a loss whose first norm `calls` repeat those of an earlier one, and so count only once.
    pub(crate) fn repeating(mut self, calls: usize) -> Self {
        self.observations.drain(..calls);
        self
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
