#include "Products.h"

#include "Rewriting.h"

#include "llvm/ADT/SetVector.h"

using namespace gemmc;

bool gemmc::isDotResult(Value value) {
  SetVector<Value> sources;
  sources.insert(value);
  bool hasDot = false;
  for (size_t next = 0; next < sources.size(); ++next) {
    Operation *op = sources[next].getDefiningOp();
    SmallVector<Value, 2> incoming = getIncomingValues(sources[next]);
    sources.insert_range(incoming);
    if (op && (op->hasTrait<tile::Dot>() || isa<tile::DotAwaitOp>(op)))
      hasDot = true;
    else if (incoming.empty() && !matchPattern(sources[next], m_AnyZeroFloat()))
      return false;
  }
  return hasDot && getElementTypeOrSelf(value).isF32();
}

/// What `loop` computes from its dots' results by work on each element. MMAs that
/// are overlapped by hand are left out: ptxas delays their FMAs, and so runs out of registers.
static SmallVector<Operation *> findWorkOnDots(scf::ForOp loop) {
  DenseSet<Value> derived;
  SmallVector<Operation *> work;
  auto isDerived = [&](Value value) { return derived.contains(value); };
  loop.getBody()->walk([&](Operation *op) {
    bool keepsElements = op->hasTrait<OpTrait::Elementwise>() ||
                         (op->hasTrait<tile::Rearranges>() && !isa<tile::BroadcastOp>(op));
    if (keepsElements && llvm::any_of(op->getOperands(), isDerived)) {
      derived.insert(op->getResult(0));
      work.push_back(op);
    } else if (isa<tile::DotOp, tile::ScaledDotOp>(op)) {
      derived.insert(op->getResult(0));
    } else if (isa<scf::ForOp>(op)) {
      derived.insert_range(llvm::make_filter_range(op->getResults(), isDotResult));
    }
  });
  return work;
}

static bool onlyMovesElements(Operation *op) {
  return isa_and_nonnull<tile::ReshapeOp, tile::TransposeOp, tile::SliceOp>(op);
}

/// Whether `value` is a part of one unscaled product of E4M3, which has no infinity and is far from
/// overflowing.
static bool isBounded(Value value) {
  while (onlyMovesElements(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  auto dot = value.getDefiningOp<tile::DotOp>();
  auto isE4M3 = [](Value matrix) { return isa<Float8E4M3FNType>(getElementTypeOrSelf(matrix)); };
  return dot && isE4M3(dot.getLhs()) && isE4M3(dot.getRhs()) &&
         matchPattern(dot.getAcc(), m_AnyZeroFloat());
}

/// Adds to `factors` what `tile` is multiplied by. Fails unless that is its only use, and each
/// factor repeats its elements, so that halving it costs little.
static LogicalResult findFactors(Value tile, SmallVectorImpl<OpOperand *> &factors) {
  for (OpOperand &use : tile.getUses()) {
    Operation *user = use.getOwner();
    if (onlyMovesElements(user) && succeeded(findFactors(user->getResult(0), factors)))
      continue;
    if (!isa<arith::MulFOp>(user))
      return failure();
    factors.push_back(&user->getOpOperand(1 - use.getOperandNumber()));
    if (!isa_and_nonnull<tile::BroadcastOp, tile::SplatOp, arith::ConstantOp>(
            factors.back()->get().getDefiningOp()))
      return failure();
  }
  return success();
}

/// A maximum issues at half the rate of an addition, and an absolute value is free.
static bool addAbsoluteValue(arith::MaximumFOp relu) {
  SmallVector<OpOperand *> factors;
  if (!matchPattern(relu.getRhs(), m_PosZeroFloat()) || !isBounded(relu.getLhs()) ||
      failed(findFactors(relu, factors)))
    return false;
  for (OpOperand *factor : factors) {
    ImplicitLocOpBuilder builder(factor->getOwner()->getLoc(), factor->getOwner());
    auto type = cast<ShapedType>(factor->get().getType());
    // Lowering computes each distinct element once.
    factor->set(builder.createOrFold<arith::MulFOp>(
        factor->get(), arith::ConstantOp::create(builder, DenseElementsAttr::get(type, 0.5F))));
  }
  ImplicitLocOpBuilder builder(relu.getLoc(), relu);
  relu.replaceAllUsesWith(Value(
      arith::AddFOp::create(builder, relu.getLhs(), math::AbsFOp::create(builder, relu.getLhs()))));
  return true;
}

/// An FMA at `sum` keeps both factors in registers until then, in place of their product. That is
/// harmless only if no MMA needs registers meanwhile.
static bool followsAtOnce(Operation *sum, arith::MulFOp product) {
  Operation *op = product;
  while (op && op != sum && !op->hasTrait<tile::Dot>() && op->getNumRegions() == 0)
    op = op->getNextNode();
  return op == sum;
}

/// Fuses `product` with its one user, if that adds it to something.
static bool contract(arith::MulFOp product) {
  if (!product->hasOneUse() || !getElementTypeOrSelf(product.getType()).isF32())
    return false;
  OpOperand &use = *product->use_begin();
  Operation *user = use.getOwner();
  if (isa<arith::AddFOp, arith::SubFOp>(user)) {
    Value factor = product.getLhs(), term = user->getOperand(1 - use.getOperandNumber());
    // L2 can do the addition of an update in place, which saves the load as well.
    auto load = term.getDefiningOp<tile::LoadOp>();
    if (!followsAtOnce(user, product) || (load && isWritten(load.getView())))
      return false;
    ImplicitLocOpBuilder builder(user->getLoc(), user);
    if (isa<arith::SubFOp>(user)) {
      Value &subtracted = use.getOperandNumber() == 1 ? factor : term;
      subtracted = arith::NegFOp::create(builder, subtracted);
    }
    user->getResult(0).replaceAllUsesWith(
        math::FmaOp::create(builder, factor, product.getRhs(), term));
    user->erase();
    return true;
  }
  while (isa<tile::ReshapeOp, tile::TransposeOp>(user) && user->hasOneUse())
    user = *user->user_begin();
  auto reduce = dyn_cast<tile::ReduceOp>(user);
  if (!reduce || reduce.getCombiner() != tile::Combiner::Sum || !followsAtOnce(reduce, product))
    return false;
  product.setFastmath(product.getFastmath() | arith::FastMathFlags::contract);
  return true;
}

bool gemmc::fuseProducts(scf::ForOp loop) {
  SmallVector<arith::MulFOp> products;
  bool hasRelu = false;
  for (Operation *op : findWorkOnDots(loop))
    if (auto product = dyn_cast<arith::MulFOp>(op))
      products.push_back(product);
    else if (auto maximum = dyn_cast<arith::MaximumFOp>(op))
      hasRelu |= addAbsoluteValue(maximum);
  if (hasRelu)
    explain(loop, "reassociate = true: a ReLU is half the sum of a value and its magnitude");
  bool hasFma = llvm::count_if(products, contract) > 0;
  if (hasFma)
    explain(loop, "reassociate = true: a product of a dot's result and its sum make one FMA");
  return hasRelu || hasFma;
}
