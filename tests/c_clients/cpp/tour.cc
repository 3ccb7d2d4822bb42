// A tour of the API, which prints whatever the library answers, error codes included.
//
// Usage: tour FOLDER

#include <cstring>
#include <future>
#include <thread>

#include "common.h"

using std::cout;
using Floats = std::vector<float>;

static const OrtApi& api = Ort::GetApi();
static Ort::AllocatorWithDefaultOptions allocator;

template <typename T>
static void print(const std::vector<T>& items) {
  for (const auto& item : items) cout << ' ' << item;
}

template <typename T>
static void print_elements(const Ort::Value& value, size_t count) {
  for (size_t at = 0; at < count; at++) cout << ' ' << +value.GetTensorData<T>()[at];
}

static void print(const Ort::Value& value) {
  if (!value.IsTensor()) {
    cout << " kind " << value.GetTypeInfo().GetONNXType() << " (";
    for (size_t at = 0; at < value.GetCount(); at++) print(value.GetValue(at, allocator));
    cout << " )";
    return;
  }
  auto info = value.GetTensorTypeAndShapeInfo();
  size_t count = info.GetElementCount();
  cout << " type " << info.GetElementType() << " [";
  print(info.GetShape());
  cout << " ]";
  switch (info.GetElementType()) {
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT:
      return print_elements<float>(value, count);
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64:
      return print_elements<int64_t>(value, count);
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING:
      for (size_t at = 0; at < count; at++) cout << " '" << value.GetStringTensorElement(at) << "'";
      return;
    default:
      return print_elements<uint8_t>(value, value.GetTensorSizeInBytes());
  }
}

static void show(const char* title, const std::vector<Ort::Value>& values) {
  cout << title << ':';
  for (const auto& value : values) print(value);
  cout << '\n';
}

template <typename Info>
static void print_type(const Info& type) {
  cout << " kind " << type.GetONNXType();
  if (type.GetONNXType() == ONNX_TYPE_SEQUENCE) {
    print_type(type.GetSequenceTypeInfo().GetSequenceElementType());
  } else if (type.GetONNXType() == ONNX_TYPE_OPTIONAL) {
    print_type(type.GetOptionalTypeInfo().GetOptionalElementType());
  } else if (type.GetONNXType() == ONNX_TYPE_MAP) {
    cout << " keys " << type.GetMapTypeInfo().GetMapKeyType();
    print_type(type.GetMapTypeInfo().GetMapValueType());
  } else {
    auto tensor = type.GetTensorTypeAndShapeInfo();
    cout << " type " << tensor.GetElementType();
    print(tensor.GetShape());
    print(tensor.GetSymbolicDimensions());
  }
}

static void code(const char* title, OrtStatus* status) {
  cout << title << ": code " << (status ? api.GetErrorCode(status) : ORT_OK);
  // Programs look for these in a message.
  for (auto words : {"Unexpected input data type", "Invalid rank for input", "Config key is empty",
                     "Got invalid dimensions for input", "due to terminate flag"}) {
    if (status && std::strstr(api.GetErrorMessage(status), words)) cout << ", " << words;
  }
  cout << '\n';
  api.ReleaseStatus(status);
}

template <typename Action>
static void attempt(const char* title, Action action) {
  try {
    action();
    code(title, nullptr);
  } catch (const Ort::Exception& error) {
    code(title, api.CreateStatus(error.GetOrtErrorCode(), error.what()));
  }
}

#define ATTEMPT(...) attempt(#__VA_ARGS__, [&] { __VA_ARGS__; })
#define CODE(...) code(#__VA_ARGS__, api.__VA_ARGS__)

static Ort::Value strings(std::vector<const char*> texts) {
  int64_t count = texts.size();
  auto value = Ort::Value::CreateTensor(allocator, &count, 1, ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING);
  value.FillStringTensor(texts.data(), texts.size());
  return value;
}

static void descriptions(Ort::Env& env) {
  for (auto name : {"dense", "types", "strings", "optional", "zip", "vectorize", "defaults"}) {
    auto session = open(env, name);
    cout << name << ':';
    print(session.GetInputNames());
    print(session.GetOutputNames());
    for (size_t at = 0; at < session.GetOverridableInitializerCount(); at++)
      cout << ' ' << session.GetOverridableInitializerNameAllocated(at, allocator).get();
    for (size_t at = 0; at < session.GetInputCount(); at++)
      print_type(session.GetInputTypeInfo(at));
    print_type(session.GetOutputTypeInfo(0));
    cout << '\n';
  }
  auto session = open(env, "dense");
  auto about = session.GetModelMetadata();
  cout << about.GetProducerNameAllocated(allocator).get() << ", "
       << about.GetGraphNameAllocated(allocator).get() << ", "
       << about.GetDomainAllocated(allocator).get() << ", "
       << about.GetDescriptionAllocated(allocator).get() << ", "
       << about.GetGraphDescriptionAllocated(allocator).get() << ", " << about.GetVersion() << ", "
       << about.GetCustomMetadataMapKeysAllocated(allocator).size() << ", "
       << about.LookupCustomMetadataMapAllocated("größe", allocator).get() << ", "
       << !about.LookupCustomMetadataMapAllocated("absent", allocator) << '\n';
  ATTEMPT(session.GetInputNameAllocated(1, allocator));
  ATTEMPT(session.GetOutputTypeInfo(2));
}

static void loading(Ort::Env& env) {
  Floats x{1, 2, 3}, weights{1, 0, 0, 1, 1, 1};
  auto try_out = [&](const char* title, Ort::Session session) {
    show(title, run(session, {"x"}, list(over(x, {1, 3})), {"y"}));
  };
  auto file = contents("dense.onnx");
  try_out("from bytes", {env, file.data(), file.size(), Ort::SessionOptions()});
  try_out("external data", open(env, "external"));

  Ort::SessionOptions in_memory, replacing, saving, fixed, cancelled;
  auto apart = contents("external.onnx"), data = contents("weights");
  in_memory.AddExternalInitializersFromFilesInMemory({"weights"}, {data.data()}, {data.size()});
  try_out("external data in memory", {env, apart.data(), apart.size(), in_memory});
  auto replacement = over(weights, {3, 2});
  replacing.AddInitializer("w", replacement);
  try_out("a replaced initializer", open(env, "dense", replacing));
  saving.SetOptimizedModelFilePath((folder + "/optimized.onnx").c_str());
  open(env, "dense", saving);
  try_out("the optimised model", open(env, "optimized"));
  fixed.AddFreeDimensionOverrideByName("batch", 1);
  print_type(open(env, "dense", fixed).GetInputTypeInfo(0));
  try_out(" a fixed size", open(env, "dense", fixed.Clone()));

  ATTEMPT(replacing.AddInitializer("w", replacement));
  ATTEMPT(open(env, "absent"));
  ATTEMPT(open(env, "malformed"));
  ATTEMPT(Ort::Session(env, "no model", 8, fixed));
  ATTEMPT(Ort::Session(env, file.data(), file.size() / 2, fixed));
  ATTEMPT(Ort::Session(env, "", size_t{0}, fixed));
  cancelled.SetLoadCancellationFlag(true);
  ATTEMPT(open(env, "dense", cancelled));
}

static void settings(Ort::Env& env) {
  Ort::SessionOptions options;
  options.SetIntraOpNumThreads(2).SetInterOpNumThreads(1).SetExecutionMode(ORT_PARALLEL);
  options.DisableCpuMemArena().DisableMemPattern().AddConfigEntry("colour", "green");
  cout << options.HasConfigEntry("colour") << options.GetConfigEntry("colour") << '\n';
  char text[3];
  size_t size = sizeof text;
  CODE(GetSessionConfigEntry(options, "colour", text, &size));
  cout << size << '\n';
  ATTEMPT(options.GetConfigEntry("absent"));
  ATTEMPT(options.AddConfigEntry("", "empty"));
  ATTEMPT(options.SetGraphOptimizationLevel(GraphOptimizationLevel(7)));
  ATTEMPT(options.AppendExecutionProvider("Abacus"));
  cout << Ort::GetAvailableProviders().back() << env.GetEpDevices()[0].EpName() << '\n';

  Ort::RunOptions running;
  running.SetRunTag("tag").AddConfigEntry("colour", "red");
  cout << running.GetRunTag() << ' ' << running.GetRunLogSeverityLevel() << ' '
       << running.GetConfigEntry("colour") << !running.GetConfigEntry("absent") << '\n';

  Floats x{1, -2, 3, -4};
  options.EnableProfiling((folder + "/profile").c_str());
  auto session = open(env, "relu", options);
  run(session, {"x"}, list(over(x, {4})), {"y"});
  auto profile = contents(session.EndProfilingAllocated(allocator).get() + folder.size());
  cout << "profile: " << (profile.find("model_run") != std::string::npos)
       << (profile.find("_kernel_time") != std::string::npos) << '\n';
}

static void memory(Ort::Env& env) {
  auto host = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  Ort::MemoryInfo gpu("Cuda", OrtDeviceAllocator, 1, OrtMemTypeDefault);
  for (auto* info : {&host, &gpu}) {
    cout << info->GetAllocatorName() << ' ' << info->GetDeviceId() << ' ' << info->GetDeviceType()
         << ' ' << info->GetMemoryType() << ' ' << (*info == allocator.GetInfo()) << '\n';
  }
  ATTEMPT(Ort::MemoryInfo("Abacus", OrtDeviceAllocator, 0, OrtMemTypeDefault));
  ATTEMPT(env.CreateAndRegisterAllocator(host, Ort::ArenaCfg(0, -1, -1, -1)));
  ATTEMPT(env.UnregisterAllocator(host));
  ATTEMPT(env.UnregisterAllocator(host));

  auto session = open(env, "relu");
  Ort::Allocator own(session, host);
  std::vector<int64_t> shape{2, 3}, negative{-1, 3};
  auto tensor = Ort::Value::CreateTensor<float>(own, shape.data(), 2);
  tensor.At<float>({1, 2}) = 5;
  cout << tensor.GetTensorData<float>()[5] << ' ' << tensor.GetTensorSizeInBytes() << ' '
       << tensor.GetTensorMemoryInfo().GetAllocatorName() << '\n';
  Floats few{1, 2};
  ATTEMPT(tensor.At<float>({2, 0}));
  ATTEMPT(tensor.At<float>({0}));
  ATTEMPT(tensor.GetCount());
  ATTEMPT(over(few, shape));
  ATTEMPT(over(few, negative));
  ATTEMPT(Ort::Value::CreateTensor<float>(own, negative.data(), 2));
  ATTEMPT(Ort::Value::CreateTensor(own, shape.data(), 2, ONNXTensorElementDataType(31)));
}

static void runs(Ort::Env& env) {
  auto dense = open(env, "dense");
  Floats x{1, 2, 3, -4, 5, 6}, y(4), none;
  auto inputs = list(over(x, {2, 3}));
  show("both outputs", run(dense, {"x"}, inputs, {"best", "y"}));
  x[0] = 100;
  show("changed in place", run(dense, {"x"}, inputs, {"y"}));
  show("no rows", run(dense, {"x"}, list(over(none, {0, 3})), {"y"}));

  const char *input = "x", *outputs[] = {"y", "best"};
  auto into = [&](std::vector<Ort::Value> values) {
    dense.Run(Ort::RunOptions(), &input, inputs.data(), 1, outputs, values.data(), values.size());
    show("preallocated", values);
  };
  into(list(over(y, {2, 2}), Ort::Value(nullptr)));
  print(y);
  std::vector<int64_t> integers(6);
  ATTEMPT(into(list(over(y, {4}))));
  ATTEMPT(into(list(over(integers, {2, 2}))));
  ATTEMPT(run(dense, {"z"}, inputs, {"y"}));
  ATTEMPT(run(dense, {"x"}, inputs, {"z"}));
  ATTEMPT(run(dense, {"x"}, inputs, {}));
  ATTEMPT(run(dense, {"x"}, list(over(x, {6})), {"y"}));
  ATTEMPT(run(dense, {"x"}, list(over(x, {3, 2})), {"y"}));
  ATTEMPT(run(dense, {"x"}, list(over(integers, {2, 3})), {"y"}));
  ATTEMPT(run(dense, {"x"}, list(Ort::Value(nullptr)), {"y"}));

  auto exchange = open(env, "exchange");
  Floats a{1, 2}, b{3, 4};
  auto results = run(exchange, {"b", "a"}, list(over(b, {2}), over(a, {2})), {"new_a", "new_b"});
  a[0] = b[0] = 0;
  show("results own their memory", results);

  auto defaults = open(env, "defaults");
  show("a default", run(defaults, {"x"}, list(over(b, {2})), {"y"}));
  show("overridden", run(defaults, {"x", "scale"}, list(over(b, {2}), over(a, {2})), {"y"}));

  auto lora = open(env, "lora");
  auto adapter = Ort::LoraAdapter::CreateLoraAdapter(folder + "/lora.onnx_adapter", nullptr);
  Ort::RunOptions options;
  show("not adapted", run(lora, {"x"}, list(over(b, {1, 2})), {"y"}, options));
  options.AddActiveLoraAdapter(adapter);
  show("adapted", run(lora, {"x"}, list(over(b, {1, 2})), {"y"}, options));
}

static void element_types(Ort::Env& env) {
  auto types = open(env, "types");
  std::vector<uint8_t> bytes{1, 200}, nibbles{0x8e, 0x64, 0x02};
  std::vector<Ort::Float16_t> halves{Ort::Float16_t(1.5f), Ort::Float16_t(-3.f)};
  bool mask[] = {false, true};
  int64_t two = 2, five = 5;
  auto host = allocator.GetInfo();
  auto inputs =
      list(over(bytes, {2}), Ort::Value::CreateTensor(host, mask, 2, &two, 1), over(halves, {2}));
  show("types", run(types, {"bytes", "mask", "halves"}, inputs, {"kept", "inverse", "doubled"}));
  auto narrow = open(env, "nibbles");
  auto codes = Ort::Value::CreateTensor(host, nibbles.data(), 3, &five, 1,
                                        ONNX_TENSOR_ELEMENT_DATA_TYPE_INT4);
  show("nibbles", run(narrow, {"codes"}, list(std::move(codes)), {"numbers", "halved"}));

  auto words = strings({"größe", "", "three"});
  words.FillStringTensorElement("one", 2);
  *words.GetResizedStringTensorElementBuffer(1, 1) = '!';
  std::string text(words.GetStringTensorDataLength(), ' ');
  std::vector<size_t> offsets(3);
  words.GetStringTensorContent(text.data(), text.size(), offsets.data(), 3);
  print(offsets);
  cout << ' ' << text << '\n';
  ATTEMPT(words.GetStringTensorContent(text.data(), 2, offsets.data(), 3));
  ATTEMPT(words.GetStringTensorContent(text.data(), text.size(), offsets.data(), 2));
  ATTEMPT(words.GetStringTensorElement(2, 0, text.data()));
  ATTEMPT(words.GetStringTensorElementLength(3));
  ATTEMPT(words.FillStringTensorElement("beyond", 3));
  ATTEMPT(words.FillStringTensor(nullptr, 0));
  ATTEMPT(inputs[0].GetStringTensorDataLength());
  auto session = open(env, "strings");
  show("strings", run(session, {"words"}, list(std::move(words)), {"twice"}));
}

static void containers(Ort::Env& env) {
  Floats first{1, 2}, second{3}, scores{0.5, 0.25, 0.125};
  std::vector<int64_t> keys{5, 7};
  auto sequence = open(env, "sequence"), zip = open(env, "zip"), optional = open(env, "optional");
  auto pieces = list(Ort::Value::CreateSequence(list(over(first, {2}), over(second, {1}))));
  show("a sequence", run(sequence, {"pieces"}, pieces, {"joined", "longer"}));
  auto labelled = run(zip, {"scores"}, list(over(scores, {1, 3})), {"by_label"});
  print_type(labelled[0].GetTypeInfo());
  show(" maps", labelled);
  auto vectorize = open(env, "vectorize");
  auto features = list(Ort::Value::CreateMap(over(keys, {2}), over(first, {2})));
  show("a map", run(vectorize, {"features"}, features, {"row"}));
  show("given", run(optional, {"maybe"}, list(over(first, {2})), {"given"}));
  show("left out", run(optional, {}, {}, {"given"}));

  ATTEMPT(Ort::Value::CreateSequence({}));
  ATTEMPT(Ort::Value::CreateSequence(pieces));
  ATTEMPT(Ort::Value::CreateSequence(list(over(first, {2}), over(keys, {2}))));
  ATTEMPT(Ort::Value::CreateMap(over(first, {2}), over(first, {2})));
  ATTEMPT(Ort::Value::CreateMap(over(keys, {2}), over(second, {1})));
  ATTEMPT(features[0].GetValue(2, allocator));
  ATTEMPT(pieces[0].GetValue(2, allocator));
  ATTEMPT(pieces[0].GetTensorTypeAndShapeInfo());
}

static void binding(Ort::Env& env) {
  auto dense = open(env, "dense"), relu = open(env, "relu");
  Floats x{1, 2, 3}, y(2), shared{1, -2, 3, -4};
  Ort::IoBinding bound(dense), in_place(relu);
  bound.BindInput("x", over(x, {1, 3}));
  bound.BindOutput("best", allocator.GetInfo());
  bound.BindOutput("y", over(y, {1, 2}));
  for (float first : {1, 100}) {
    x[0] = first;
    dense.Run(Ort::RunOptions(), bound);
    bound.SynchronizeOutputs();
    print(bound.GetOutputNames());
    print(y);
    show(" bound", bound.GetOutputValues());
  }
  bound.ClearBoundOutputs();
  cout << bound.GetOutputNames().size() << bound.GetOutputValues().size() << '\n';
  ATTEMPT(dense.Run(Ort::RunOptions(), bound));

  in_place.BindInput("x", over(shared, {4}));
  in_place.BindOutput("y", over(shared, {4}));
  relu.Run(Ort::RunOptions(), in_place);
  print(shared);
  cout << '\n';
}

static void threads(Ort::Env& env) {
  Ort::SessionOptions options;
  options.SetIntraOpNumThreads(2);
  auto endless = open(env, "endless", options);
  std::vector<int64_t> trips{INT64_MAX};
  Floats x{0};
  auto inputs = list(over(trips, {}), over(x, {}));
  Ort::RunOptions stoppable;
  std::thread stopper([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    stoppable.SetTerminate();
  });
  ATTEMPT(run(endless, {"trips", "x"}, inputs, {"y"}, stoppable));
  stopper.join();
  trips[0] = 3;
  ATTEMPT(run(endless, {"trips", "x"}, inputs, {"y"}, stoppable));
  stoppable.UnsetTerminate();

  auto done = [](void* promise, OrtValue**, size_t count, OrtStatus* status) {
    cout << count << ' ';
    code("called back", status);
    static_cast<std::promise<void>*>(promise)->set_value();
  };
  const char* names[] = {"trips", "x"};
  for (const char* output : {"y", "z"}) {
    std::promise<void> promise;
    auto results = list(Ort::Value(nullptr));
    endless.RunAsync(stoppable, names, inputs.data(), 2, &output, results.data(), 1, done,
                     &promise);
    promise.get_future().wait();
    if (results[0]) show("asynchronously", results);
  }

  std::vector<std::future<std::vector<Ort::Value>>> callers;
  auto call = [&] { return run(endless, {"trips", "x"}, inputs, {"y"}); };
  for (int count = 0; count < 4; count++) callers.push_back(std::async(std::launch::async, call));
  for (auto& caller : callers) show("at once", caller.get());
}

int main(int, char** arguments) {
  folder = arguments[1];
  Ort::Env env(ORT_LOGGING_LEVEL_FATAL, "tour");
  for (auto part : {descriptions, loading, settings, memory, runs, element_types, containers,
                    binding, threads}) {
    part(env);
  }
}
