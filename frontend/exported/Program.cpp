#include "frontend/exported/Program.h"

#include "frontend/exported/InputChecks.h"
#include "frontend/exported/Signature.h"
#include "frontend/files/WeightFiles.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

namespace memopt::frontend::exported {
namespace {

const char *const kExportAgain = "export the model again, with the PyTorch that mem-opt uses";

Json readJson(Archive &archive, const std::string &record) {
  if (!archive.has(record))
    throw Malformed("it lacks " + record);
  if (archive.size(record) > kLargestJson)
    throw Refusal("has more than 256 MiB of JSON in " + record, "export a part of the model, or trace it");
  return checkpoint::parseJson(archive.text(record), kDeepest);
}

std::string findProgram(Archive &archive) {
  if (archive.has("serialized_exported_program.json"))
    throw Refusal("is in the format of PyTorch 2.7 or older", kExportAgain);
  if (archive.has("archive_version") && archive.text("archive_version") != "0")
    throw Refusal("is in an archive format that is newer than mem-opt", kExportAgain);
  if (archive.has("byteorder") && archive.text("byteorder") != "little")
    throw Refusal("was written on a big-endian machine", "export the model again on this one");
  if (archive.has("models/model.json"))
    return "model";
  std::vector<std::string> names;
  for (const std::string &record : archive.records())
    if (llvm::StringRef name = record; name.consume_front("models/") && name.consume_back(".json"))
      names.push_back(name.str());
  if (names.size() != 1)
    throw Refusal(names.empty() ? "holds no exported program; it may be an AOTInductor package"
                                : "holds several exported programs",
                  "write one with torch.export.save(torch.export.export(model, inputs), \"model.pt2\")");
  return names.front();
}

/// The archive's weights and constants. Those in one record share a storage, so ties stay.
class Payloads {
public:
  Payloads(Archive &archive, const std::string &program, bool allowsMeta)
      : archive(archive), allowsMeta(allowsMeta) {
    if (archive.has("data/weights/" + program + ".pt"))
      throw Refusal("has pickled weights, as PyTorch 2.8 wrote them", kExportAgain);
    for (const std::string kind : {"weights", "constants"})
      configs[kind] = readJson(archive, "data/" + kind + "/" + program + "_" + kind + "_config.json");
  }

  at::Tensor tensor(const std::string &name) {
    for (const auto &[kind, config] : configs)
      if (config.at("config").contains(name))
        return read(name, "data/" + kind + "/", config.at("config").at(name));
    throw Malformed("it lacks the tensor " + shown(name));
  }

  /// The names that were exported from the meta device, in the order of reading, by their type and layout.
  std::map<std::string, std::vector<std::string>> withoutData;

private:
  static int64_t countOf(const Json &size) { return checkpoint::countIn(size.at("as_int")); }

  at::Tensor read(const std::string &name, const std::string &folder, const Json &entry) {
    if (entry.at("use_pickle").get<bool>())
      refuseFeature("a tensor subclass for " + shown(name));
    const Json &meta = entry.at("tensor_meta");
    requireStrided(meta.at("layout"));
    const std::string record = folder + textOf(entry.at("path_name"));
    if (!archive.has(record))
      throw Malformed("it lacks " + shown(record));
    const std::vector<int64_t> sizes = c10::fmap(itemsOf(meta.at("sizes")), countOf);
    const std::vector<int64_t> strides = c10::fmap(itemsOf(meta.at("strides")), countOf);
    const int64_t offset = countOf(meta.at("storage_offset"));
    const c10::ScalarType type = scalarTypeOf(meta.at("dtype"));
    const size_t needed = at::detail::computeStorageNbytes(sizes, strides, c10::elementSize(type), offset);
    const bool lacksData = needed > 0 && archive.size(record) == 0;
    if (lacksData && allowsMeta) {
      withoutData[meta.dump()].push_back(name);
      return placeholderFor(at::empty_strided(sizes, strides, at::TensorOptions(c10::kMeta).dtype(type)))
          .set_requires_grad(meta.at("requires_grad").get<bool>());
    }
    if (lacksData)
      throw Refusal("has no data for " + shown(name) + ": it was exported from meta or fake tensors",
                    "load the model's weights before exporting it");
    if (needed > archive.size(record))
      throw Malformed("the tensor " + shown(name) + " reaches outside its record");
    if (needed == 0)
      return at::empty(sizes, type).set_requires_grad(meta.at("requires_grad").get<bool>());
    c10::Storage &storage = storages[record];
    if (!storage)
      storage = archive.wholeStorage(record);
    // Tied names must be one tensor to autograd, or each would get a part of the gradient.
    at::Tensor &tensor = tensors[record + meta.dump()];
    if (!tensor.defined())
      tensor = at::empty({0}, type)
                   .set_(storage, offset, sizes, strides)
                   .set_requires_grad(meta.at("requires_grad").get<bool>());
    return tensor;
  }

  Archive &archive;
  bool allowsMeta;
  std::map<std::string, Json> configs;
  std::map<std::string, c10::Storage> storages;
  std::map<std::string, at::Tensor> tensors;
};

class ProgramReader {
public:
  ProgramReader(Archive &archive, const std::string &name, const Json &program, bool allowsMeta)
      : archive(archive), programName(name), program(program), module(program.at("graph_module")),
        specs(module.at("signature")), payloads(archive, name, allowsMeta), importer(*graph, modules) {}

  jit::Module run() && {
    graph->addInput("self")->setType(modules.root().type());
    for (const Json &entry : itemsOf(module.at("module_call_graph")))
      modules.add(textOf(entry.at("fqn")));
    const Json &call = module.at("module_call_graph").at(0).at("signature");
    std::vector<const Json *> inputs;
    for (const Json &spec : itemsOf(specs.at("input_specs")))
      if (!addState(Tagged(spec)))
        inputs.push_back(&spec);
    std::vector<c10::Argument> arguments = addInputs(importer, program, call, inputs);
    refuseSharedInputs(archive, programName, module.at("graph"), inputs);
    const std::vector<Mutation> mutations = prepareMutations();

    importer.addNodes(module.at("graph"));
    std::vector<jit::Value *> results;
    for (const Json &json : itemsOf(specs.at("output_specs"))) {
      if (const Tagged spec(json); spec.tag == "user_output")
        results.push_back(importer.valueOf(spec.value.at("arg")));
      else if (!spec.tag.ends_with("_mutation"))
        refuseFeature("a result of the kind " + shown(spec.tag));
    }
    if (!mutations.empty())
      importer.withGradients(graph->insertConstant(false), [&] {
        for (const Mutation &mutation : mutations)
          graph->insert(c10::aten::copy_, {mutation.target, importer.named(mutation.result)});
      });
    graph->registerOutput(nestResults(*graph, call, results));
    restoreTies();

    arguments.insert(arguments.begin(), c10::Argument("self", modules.root().type()));
    modules.addMethod(modules.root(), "forward", graph)
        .setSchema({"forward", "", std::move(arguments), {c10::Argument("", graph->outputs()[0]->type())}});
    return modules.root();
  }

private:
  /// A new value that the graph computes for a buffer or an input, and does not write itself.
  struct Mutation {
    jit::Value *target;
    std::string result;
  };

  /// False for an input that the caller gives.
  bool addState(const Tagged &spec) {
    if (spec.tag == "user_input" || spec.tag == "constant_input")
      return false;
    if (spec.tag != "parameter" && spec.tag != "buffer" && spec.tag != "tensor_constant")
      refuseFeature(spec.tag == "token" ? "operators with side effects, such as printing"
                                        : "an input of the kind " + shown(spec.tag));
    const std::string &name = textOf(spec.value.at(spec.tag + "_name"));
    const std::string &local = textOf(spec.value.at("arg").at("name"));
    const at::Tensor tensor = payloads.tensor(name);
    if (spec.tag == "tensor_constant") {
      importer.define(local, graph->insertConstant(tensor.detach()));
      importer.forbidWrites(importer.named(local), "a tensor attribute that is not a buffer");
    } else {
      importer.define(local, modules.addTensor(*graph, name, tensor, spec.tag == "parameter"));
    }
    localNames[name] = local;
    return true;
  }

  /// Without data, the archive does not say what is tied. But its graph reads a tied tensor by the last of
  /// its names alone. So a tensor that is never read is taken for the next one of its layout that is.
  void restoreTies() {
    for (const auto &[layout, names] : payloads.withoutData) {
      std::optional<std::string> read;
      for (const std::string &name : llvm::reverse(names)) {
        if (!modules.hasTensor(name))
          continue;
        if (importer.named(localNames.at(name))->hasUses())
          read = name;
        else if (read)
          modules.tie(name, *read);
      }
    }
  }

  std::vector<Mutation> prepareMutations() {
    std::vector<Mutation> mutations;
    const auto add = [&](const std::string &local, const Json &result) {
      mutations.push_back({importer.named(local), textOf(result.at("name"))});
      // Backward, and the other mutations, may need the old value after the new one is written.
      importer.define(local, graph->insert(c10::aten::clone, {importer.named(local)}));
    };
    for (const Json &json : itemsOf(specs.at("output_specs"))) {
      const Tagged spec(json);
      if (llvm::StringRef kind = spec.tag; kind.consume_back("_mutation")) {
        const std::string &name = textOf(spec.value.at(kind.str() + "_name"));
        add(kind == "user_input" ? name : localNames.at(name), spec.value.at("arg"));
      }
    }
    for (const Json &node : itemsOf(module.at("graph").at("nodes")))
      if (assignsBuffer(node))
        add(textOf(node.at("inputs").at(0).at("arg").at("as_tensor").at("name")),
            node.at("inputs").at(1).at("arg").at("as_tensor"));
    return mutations;
  }

  Archive &archive;
  std::string programName;
  const Json &program, &module, &specs;
  Payloads payloads;
  Modules modules;
  std::shared_ptr<jit::Graph> graph = std::make_shared<jit::Graph>();
  Importer importer;
  std::map<std::string, std::string> localNames; ///< From a tensor's name in the model to that in the graph.
};

} // namespace

torch::jit::Module readProgram(Archive &archive, const std::string &path, bool allowsMeta) try {
  const std::string name = findProgram(archive);
  const Json program = readJson(archive, "models/" + name + ".json");
  // A new minor version only adds members, and one that is not known is refused where it is met.
  if (const int major = program.at("schema_version").at("major"); major != kSchemaMajor)
    throw Refusal(c10::str("has ", major > kSchemaMajor ? "a newer" : "an older", " export schema, version ",
                           major, ", and mem-opt reads version ", kSchemaMajor),
                  kExportAgain);
  return ProgramReader(archive, name, program, allowsMeta).run();
} catch (const Refusal &refusal) {
  throw Failure(path + " " + refusal.what());
} catch (const std::exception &error) {
  const std::string cause = briefly(error);
  const bool hasCode = cause.starts_with("[json.exception");
  throw Failure(path + " is a damaged torch.export archive: " +
                    (hasCode ? llvm::StringRef(cause).split("] ").second.str() : cause),
                "export it again; if torch.export.load reads it, give the result to memopt.optimize");
}

} // namespace memopt::frontend::exported
