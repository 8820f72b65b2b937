{{- /* Narrowed to this release, so that several releases do not each report the same trouble. */ -}}
{{- $file := .Files.Get "files/alerts.yaml" | replace `job=~".*plimsoll.*"` (include "plimsoll.series" .) -}}
{{- $group := first (fromYaml $file).groups -}}
{{- $custom := .Values.alerts.customRules | default dict -}}
{{- $disabled := .Values.alerts.disabled | default dict -}}

{{- $names := list -}}
{{- $rules := list -}}
{{- range $rule := $group.rules -}}
{{- $names = append $names $rule.alert -}}
{{- $given := get $custom $rule.alert | default dict -}}
{{- if not (kindIs "invalid" $given.threshold) -}}
{{- $default := regexFind `[<>]=? [0-9.]+$` $rule.expr | splitList " " | last -}}
{{- if not $default -}}
{{- fail (printf "alerts.customRules.%s has a threshold, but that alert has none. It takes for and severity." $rule.alert) -}}
{{- end -}}
{{- if and (lt (float64 $default) 1.0) (gt (float64 $given.threshold) 1.0) -}}
{{- fail (printf "alerts.customRules.%s.threshold is a share from 0 to 1, such as the default of %s." $rule.alert $default) -}}
{{- end -}}
{{- $comparison := printf `([<>]=?) %s( |$)` (regexQuoteMeta $default) -}}
{{- $_ := set $rule "expr" (regexReplaceAll $comparison $rule.expr (printf "${1} %s${2}" (toJson $given.threshold))) -}}
{{- end -}}
{{- with $given.for }}{{ $_ := set $rule "for" . }}{{ end -}}
{{- $_ := mergeOverwrite $rule.labels ($.Values.alerts.additionalRuleLabels | default dict) -}}
{{- with $given.severity }}{{ $_ := set $rule.labels "severity" . }}{{ end -}}
{{- if not (get $disabled $rule.alert) }}{{ $rules = append $rules $rule }}{{ end -}}
{{- end -}}

{{- range $section, $alerts := dict "customRules" $custom "disabled" $disabled -}}
{{- range $name, $_ := $alerts -}}
{{- if not (has $name $names) -}}
{{- fail (printf "alerts.%s has %s, which is not an alert. The alerts are %s." $section $name (join ", " $names)) -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{- if .Values.alerts.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "plimsoll.metadata" (list $ .Values.alerts.labels) | nindent 2 }}
spec:
  groups: {{- list (set $group "rules" $rules) | toYaml | nindent 4 }}
{{- end }}
