// Custom operators of each style. The program is also built as a library, which it then loads.
//
// Usage: custom FOLDER LIBRARY

#include <onnxruntime_lite_custom_op.h>

#include <cstring>

#include "common.h"

using Ort::Custom::Tensor;
using std::cout;
using Floats = std::vector<float>;

// Adds up any number of inputs. It throws if the total is negative.
struct Total {
  void Compute(OrtKernelContext* raw) {
    Ort::KernelContext context(raw);
    float total = 0;
    for (size_t at = 0; at < context.GetInputCount(); at++) {
      total += *context.GetInput(at).GetTensorData<float>();
    }
    if (total < 0) throw std::runtime_error("below zero");
    *context.GetOutput(0, {1}).GetTensorMutableData<float>() = total;
  }
};

// Adds an attribute of each kind to its input. It returns a status if that is negative.
struct Offset {
  Offset(Ort::ConstKernelInfo info) {
    Ort::AllocatorWithDefaultOptions allocator;
    offset = info.GetAttribute<int64_t>("i") + info.GetAttribute<float>("f") +
             info.GetAttributes<int64_t>("is").at(1) + info.GetAttributes<float>("fs").at(1) +
             *info.GetTensorAttribute("t", allocator).GetTensorData<float>() +
             info.GetAttribute<std::string>("s").size();
  }
  OrtStatusPtr ComputeV2(OrtKernelContext* raw) {
    Ort::KernelContext context(raw);
    float x = *context.GetInput(0).GetTensorData<float>();
    if (x < 0) return Ort::Status("below zero", ORT_INVALID_ARGUMENT).release();
    *context.GetOutput(0, {1}).GetTensorMutableData<float>() = x + offset;
    return nullptr;
  }
  float offset;
};

template <typename Self, typename Kernel, bool has_status>
struct OnFloats : Ort::CustomOpBase<Self, Kernel, has_status> {
  size_t GetInputTypeCount() const { return 1; }
  size_t GetOutputTypeCount() const { return 1; }
  auto GetInputType(size_t) const { return ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT; }
  auto GetOutputType(size_t) const { return ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT; }
};

struct TotalOp : OnFloats<TotalOp, Total, false> {
  const char* GetName() const { return "Total"; }
  auto GetInputCharacteristic(size_t) const { return INPUT_OUTPUT_VARIADIC; }
  void* CreateKernel(const OrtApi&, const OrtKernelInfo*) const { return new Total; }
};

struct OffsetOp : OnFloats<OffsetOp, Offset, true> {
  const char* GetName() const { return "Offset"; }
  OrtStatusPtr CreateKernelV2(const OrtApi&, const OrtKernelInfo* info, void** kernel) const {
    *kernel = new Offset(Ort::ConstKernelInfo(info));
    return nullptr;
  }
};

template <typename T>
static void divide(const Tensor<T>& x, std::optional<const Tensor<T>*> divisor, Tensor<T>& y) {
  *y.Allocate({1}) = *x.Data() / (divisor ? *(*divisor)->Data() : 2);
}

static void echo(const Tensor<std::string>& words, Tensor<std::string>& twice) {
  twice.SetStringOutput({words.Data()[0], "", words.Data()[0] + "ß"}, {3});
}

// Only the model says which types its outputs have.
static void count(const Ort::Custom::Variadic& inputs, Ort::Custom::Variadic& outputs) {
  *outputs.AllocateOutput<float>(0, {1}) = 0.5;
  *outputs.AllocateOutput<int64_t>(1, {1}) = inputs.Size();
}

extern "C" OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase*) {
  using Ort::Custom::CreateLiteCustomOp;
  const char* cpu = "CPUExecutionProvider";
  static const OrtCustomOp* operators[] = {
      new TotalOp, new OffsetOp, CreateLiteCustomOp("Divide", cpu, divide<float>),
      CreateLiteCustomOp("Divide", cpu, divide<int64_t>), CreateLiteCustomOp("Echo", cpu, echo),
      CreateLiteCustomOp("Count", cpu, count)};
  static Ort::CustomOpDomain domain = [] {
    Ort::CustomOpDomain domain("org.example");
    for (auto* each : operators) domain.Add(each);
    return domain;
  }();
  return Ort::GetApi().AddCustomOpDomain(options, domain);
}

static void show(Ort::Env& env, const Ort::SessionOptions& options) {
  auto session = open(env, "custom", options);
  // Each failure is followed by a run that succeeds.
  for (auto [a, b] : {std::pair<float, float>{7, 4}, {1, -9}, {5, 2}, {-1, 8}, {9, 3}}) {
    Floats first{a}, second{b};
    try {
      auto results = run(session, {"a", "b"}, list(over(first, {1}), over(second, {1})),
                         {"total", "offset", "half", "ratio", "whole", "words", "count"});
      for (int at = 0; at < 4; at++) cout << *results[at].GetTensorData<float>() << ' ';
      cout << *results[4].GetTensorData<int64_t>() << ' ' << *results[6].GetTensorData<int64_t>();
      for (int at = 0; at < 3; at++) cout << " '" << results[5].GetStringTensorElement(at) << "'";
      cout << '\n';
    } catch (const Ort::Exception& error) {
      cout << (error.GetOrtErrorCode() == ORT_INVALID_ARGUMENT ? "invalid:" : "failed:");
      for (const char* words : {"below zero", "the_total", "the_offset"}) {
        if (std::strstr(error.what(), words)) cout << ' ' << words;
      }
      cout << '\n';
    }
  }
}

int main(int, char** arguments) {
  folder = arguments[1];
  Ort::Env env(ORT_LOGGING_LEVEL_FATAL, "custom");
  Ort::SessionOptions by_name, from_library;
  by_name.RegisterCustomOpsUsingFunction("RegisterCustomOps");
  show(env, by_name);
  Ort::ThrowOnError(Ort::GetApi().RegisterCustomOpsLibrary_V2(from_library, arguments[2]));
  show(env, from_library);
}
