/// \file
/// The optimizer's arithmetic, written once for every kernel. Formats.h explains lanes and the linkage.
///
/// Operations come in the order of single-tensor `torch.optim`. Compile with contraction off: a multiply and
/// an add are fused only where this file says so, and then every kernel rounds alike.
#pragma once

#include "runtime/optimizer/Formats.h"

namespace memopt::optimizer {
namespace {

/// A rule's scalars, derived in double as Python does and rounded once.
template <class Scalar> struct Coefficients {
  Scalar gradientScale;
  Scalar l2;         ///< Weight decay that goes through the gradient.
  Scalar shrink;     ///< Decoupled weight decay, as a factor.
  Scalar momentum;   ///< SGD only.
  Scalar lerpWeight; ///< Measured from the end that is nearer.
  Scalar beta2, oneMinusBeta2, rootCorrection2, epsilon;
  Scalar negativeStep;
  bool adam, hasL2, lerpFromGradient;
  bool usesFirstMoment; ///< False for SGD without momentum. Only Adam uses the second.
};

template <class Scalar>
MEMOPT_INLINE Coefficients<Scalar> coefficientsOf(const Rule &rule, const Verdict *verdict) {
  const bool adam = rule.kind != RuleKind::Sgd, decoupled = rule.kind == RuleKind::AdamW;
  const auto towardGradient = static_cast<Scalar>(1 - rule.beta1);
  Coefficients<Scalar> c{};
  c.adam = adam;
  c.hasL2 = !decoupled && rule.weightDecay != 0;
  c.lerpFromGradient = towardGradient >= Scalar(0.5);
  c.usesFirstMoment = adam || rule.beta1 != 0;
  c.gradientScale = Scalar(verdict ? verdict->gradientScale : 1);
  c.l2 = Scalar(rule.weightDecay);
  c.shrink = Scalar(decoupled ? 1 - rule.learningRate * rule.weightDecay : 1);
  c.momentum = Scalar(rule.beta1);
  c.lerpWeight = c.lerpFromGradient ? towardGradient - 1 : towardGradient;
  c.beta2 = Scalar(rule.beta2);
  c.oneMinusBeta2 = Scalar(1 - rule.beta2);
  c.rootCorrection2 = Scalar(sqrt(rule.biasCorrection2));
  c.epsilon = Scalar(rule.epsilon);
  c.negativeStep = Scalar(adam ? -rule.learningRate / rule.biasCorrection1 : -rule.learningRate);
  return c;
}

template <class Format, class Gradient> struct Arrays {
  typename Format::Weight *weight;
  const Gradient *gradient;
  typename Format::Moment *first, *second;
  typename Format::Master *master;
};

template <class Format, class Gradient, class Work> MEMOPT_INLINE auto arraysOf(const Work &work) {
  using Moment = typename Format::Moment;
  return Arrays<Format, Gradient>{
      static_cast<typename Format::Weight *>(work.weight), static_cast<const Gradient *>(work.gradient),
      static_cast<Moment *>(work.firstMoment), static_cast<Moment *>(work.secondMoment),
      static_cast<typename Format::Master *>(work.master)};
}

/// Updates the `Lanes::kWidth` elements that start at an index.
template <class Lanes, class Format> class Stepper {
public:
  using Real = typename Lanes::Real;

  template <class Gradient>
  static MEMOPT_INLINE void step(const Coefficients<typename Format::Scalar> &c,
                                 const Arrays<Format, Gradient> &arrays, int64_t index) {
    Io::storeParameter(arrays.weight, arrays.master, index, advance(c, arrays, index));
  }

  /// Stores the new moments, and returns the new parameter for the caller to store.
  template <class Gradient>
  static MEMOPT_INLINE Real advance(const Coefficients<typename Format::Scalar> &c,
                                    const Arrays<Format, Gradient> &arrays, int64_t index) {
    const Real weight = Io::loadParameter(arrays.weight, arrays.master, index);
    Real gradient = rounded(Io::load(arrays.gradient + index) * c.gradientScale);
    if (c.hasL2)
      gradient = rounded(Lanes::multiplyAdd(Lanes::splat(c.l2), weight, gradient));
    if (c.adam)
      return adam(c, weight, gradient, arrays.first + index, arrays.second + index);
    if (c.usesFirstMoment) {
      gradient = rounded(rounded(Io::load(arrays.first + index) * c.momentum) + gradient);
      Io::store(arrays.first + index, gradient);
    }
    return Lanes::multiplyAdd(Lanes::splat(c.negativeStep), gradient, weight);
  }

private:
  using Io = Codec<Lanes>;
  using Moment = typename Format::Moment;

  static MEMOPT_INLINE Real rounded(Real value) { return Io::template roundTo<Moment>(value); }

  static MEMOPT_INLINE Real adam(const Coefficients<typename Format::Scalar> &c, Real weight, Real gradient,
                                 Moment *firstMoment, Moment *secondMoment) {
    Real first = Io::load(firstMoment), second = Io::load(secondMoment);
    first = rounded(Lanes::multiplyAdd(Lanes::splat(c.lerpWeight), gradient - first,
                                       c.lerpFromGradient ? gradient : first));
    second = rounded(Lanes::multiplyAdd(gradient * c.oneMinusBeta2, gradient, rounded(second * c.beta2)));
    Io::store(firstMoment, first);
    Io::store(secondMoment, second);
    const Real root = rounded(rounded(Lanes::squareRoot(second)) / c.rootCorrection2);
    return rounded(weight * c.shrink) + first * c.negativeStep / rounded(root + c.epsilon);
  }
};

/// Stores or adds `Lanes::kWidth` gradients, and adds the squares of the results to `sum`. `Target` is at
/// least as wide as `Source`, and is read only if `add`.
template <class Lanes, class Source, class Target>
MEMOPT_INLINE void collectLanes(const Source *source, Target *target, bool add, typename Lanes::Sum &sum) {
  auto value = Codec<Lanes>::load(source);
  if constexpr (std::is_floating_point_v<Target>) {
    if (add)
      value += Lanes::load(target);
    Lanes::store(target, value);
  } else {
    Lanes::store16(target, Lanes::load16(source));
  }
  Lanes::addSquares(sum, value);
}

MEMOPT_INLINE void judge(double sumOfSquares, const Controls &controls, Verdict &verdict) {
  const double norm = sqrt(sumOfSquares) / controls.lossScale;
  const double allowed = controls.clip > 0 ? controls.clip / (norm + 1e-6) : 1;
  verdict.norm = norm;
  // Not `fmin`, which would drop a NaN.
  verdict.gradientScale = (allowed > 1 ? 1 : allowed) / controls.lossScale;
  verdict.skip = controls.skipNonFinite && !(fabs(norm) < HUGE_VAL);
}

} // namespace
} // namespace memopt::optimizer
